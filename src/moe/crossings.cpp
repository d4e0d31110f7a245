#include "moe/crossings.h"

#include <algorithm>
#include <cstring>

#include "gpu/memory.h"

namespace sparsetile::moe {
namespace {

/// Rows, with the stamp before them.
Message stamped(int peer, u8* rows, i64 count, i64 row_bytes) {
  return {peer, rows - sizeof(Stamp), sizeof(Stamp) + static_cast<std::size_t>(count * row_bytes)};
}

template <class Visit>
void for_other_nodes(const WindowMap& map, const Visit& visit) {
  for (int node = 0; node < map.shape.nodes; ++node) {
    if (map.outboxes[node].is_exchanged) visit(node, map.outboxes[node]);
  }
}

template <class Visit>
void for_other_lanes(const WindowMap& map, const Visit& visit) {
  for (const int source : map.lane_sources) {
    if (map.peers[source].control == nullptr) visit(source, map.peers[source]);
  }
}

}  // namespace

i64 Exchange::sent_bytes() const {
  i64 bytes = 0;
  for (const Message& send : sends) bytes += static_cast<i64>(send.bytes);
  return bytes;
}

RowCounts Crossings::unread_counts() const {
  const GroupShape& shape = map_.shape;
  RowCounts counts(count_at(shape.rounds, 0));
  for (int round = 0; round < shape.rounds && !shape.compacts; ++round) {
    std::fill_n(&counts[count_at(round, 0)], shape.nodes + shape.lanes,
                shape.tokens_in(round, shape.max_tokens));
  }
  return counts;
}

Crossings::Manifests Crossings::read_manifests(int device, void* stream) const {
  const GroupShape& shape = map_.shape;
  Manifests found{unread_counts(), std::vector<Cargo>(shape.lanes), {}};
  std::vector<i32> words(shape.entries_at / sizeof(i32));
  const auto read = [&](int source) {
    gpu::copy_to_host(device, words.data(), map_.peers[source].lane, shape.entries_at, stream);
    Manifest manifest{};
    std::memcpy(static_cast<void*>(&manifest), words.data(), sizeof manifest);
    return manifest;
  };
  const auto keep_counts = [&](int node, int column) {
    for (int round = 0; round < shape.rounds; ++round) {
      const i32 rows = words[shape.crossings_at() / sizeof(i32) + i64{round} * shape.nodes + node];
      found.counts[count_at(round, column)] = std::clamp(rows, 0, shape.round_tokens);
    }
  };
  const u64 step = read(shape.rank).step;
  for_other_nodes(map_, [&](int node, const Outbox& /*outbox*/) { keep_counts(node, node); });
  for_other_lanes(map_, [&](int source, const Peer& peer) {
    const Manifest manifest = read(source);
    if (manifest.step < step && !found.missing) found.missing = source;
    found.cargo[peer.lane_index] = static_cast<Cargo>(manifest.cargo);
    keep_counts(shape.node, shape.nodes + peer.lane_index);
  });
  return found;
}

void Crossings::add_manifests(Exchange& exchange) const {
  const auto bytes = static_cast<std::size_t>(map_.shape.entries_end(map_.shape.max_tokens));
  for_other_nodes(map_, [&](int /*node*/, const Outbox& outbox) {
    exchange.sends.push_back({outbox.forwarder, map_.peers[map_.shape.rank].lane, bytes});
  });
  for_other_lanes(map_, [&](int source, const Peer& peer) {
    exchange.receives.push_back({source, peer.lane, bytes});
  });
}

void Crossings::add_tokens(Exchange& exchange, int round, const RowCounts& counts, Cargo cargo,
                           const std::vector<Cargo>& lane_cargo) const {
  const GroupShape& shape = map_.shape;
  // Whole buffers are the same for plain and FP8 rows, so that ranks can find that they disagree.
  const auto row_bytes = [&](Cargo sent) {
    const int widest = sent == Cargo::kNothing ? 0 : group_.dispatch_stride();
    return lane_cargo.empty() ? widest : std::min(widest, group_.wire_row(sent).stride());
  };
  for_other_nodes(map_, [&](int node, const Outbox& outbox) {
    exchange.sends.push_back(stamped(outbox.forwarder, outbox.lane + shape.ring_at(round),
                                     counts[count_at(round, node)], row_bytes(cargo)));
  });
  for_other_lanes(map_, [&](int source, const Peer& peer) {
    exchange.receives.push_back(
        stamped(source, peer.lane + shape.ring_at(round),
                counts[count_at(round, shape.nodes + peer.lane_index)],
                row_bytes(lane_cargo.empty() ? cargo : lane_cargo[peer.lane_index])));
  });
}

Exchange Crossings::sums(int round, const RowCounts& counts) const {
  const i64 row_bytes = group_.sum_row().stride();
  const auto rows = [&](int column) {
    return std::clamp(counts[count_at(round, column)], 0, map_.shape.round_tokens);
  };
  Exchange exchange;
  for_other_lanes(map_, [&](int source, const Peer& peer) {
    exchange.sends.push_back(
        stamped(source, peer.node_sums, rows(map_.shape.nodes + peer.lane_index), row_bytes));
  });
  for_other_nodes(map_, [&](int node, const Outbox& outbox) {
    exchange.receives.push_back(
        stamped(outbox.forwarder, map_.node_sums(node), rows(node), row_bytes));
  });
  return exchange;
}

}  // namespace sparsetile::moe
