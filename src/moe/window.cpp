#include "moe/window.h"

#include <algorithm>
#include <utility>

#include "gpu/memory.h"

namespace sparsetile::moe {
namespace {

constexpr i64 kRegionAlignment = 256;
/// Fewer are written one by one in less time than a launch takes.
constexpr i64 kScalesWorthTurning = 16384;

GroupShape shape_of(const Group& group, int rank) {
  const GroupOptions& options = group.options();
  GroupShape shape{};
  shape.timeout_nanoseconds = static_cast<u64>(options.timeout * 1e9);
  // Twice what a transport allows an exchange past the time-out.
  shape.grace_nanoseconds = static_cast<u64>(std::min(2.0, options.timeout) * 1e9);
  shape.rank = rank;
  shape.ranks = group.ranks();
  shape.node = group.node_of(rank);
  shape.nodes = group.nodes();
  shape.members = static_cast<int>(group.members(shape.node).size());
  shape.home = group.home_of(rank);
  shape.lanes = static_cast<int>(group.lanes(rank).size());
  shape.experts = static_cast<int>(options.experts);
  shape.local_experts = static_cast<int>(group.experts_of(rank).size());
  shape.top_k = static_cast<int>(options.top_k);
  shape.hidden = static_cast<int>(options.hidden);
  shape.max_tokens = static_cast<int>(options.max_tokens);
  shape.round_tokens = group.round_tokens();
  shape.rounds = group.rounds();
  shape.slots = shape.rounds > 1 ? group.slots() : 1;
  shape.by_ranks = device::Divisor::of(shape.ranks);
  shape.by_top_k = device::Divisor::of(shape.top_k);
  shape.by_round_tokens = device::Divisor::of(shape.round_tokens);
  shape.capacity = group.capacity(rank);
  const int scales = group.wire_row(Cargo::kFp8).scales;
  if (options.max_tokens * options.top_k * scales >= kScalesWorthTurning) {
    shape.scale_row_words = round_up(scales, RouteLayout::kSectorWords);
  }
  shape.entries_at =
      round_up(shape.crossings_at() + i64{4} * shape.rounds * shape.nodes, kRegionAlignment);
  const i64 stamp = sizeof(Stamp);
  shape.rows_at = round_up(shape.entries_end(shape.max_tokens) + stamp, kRegionAlignment);
  shape.slot_bytes =
      round_up(i64{shape.round_tokens} * group.dispatch_stride() + stamp, kRegionAlignment);
  return shape;
}

/// -1 if `rank` does not forward for the source.
int lane_of(const Group& group, int rank, int source) {
  const std::vector<int>& lanes = group.lanes(rank);
  const auto found = std::ranges::find(lanes, source);
  return found == lanes.end() ? -1 : static_cast<int>(found - lanes.begin());
}

/// The place of `index` in a list that leaves out `own`.
i64 among_others(int index, int own) { return index < own ? index : index - 1; }

}  // namespace

WindowLayout::WindowLayout(const Group& group, int rank) : shape(shape_of(group, rank)) {
  const i64 row_bytes = group.sum_row().stride();
  lane_bytes = shape.rows_at + shape.slots * shape.slot_bytes;
  sums_bytes = (i64{1} + shape.round_tokens) * row_bytes;
  sum_ring_bytes = i64{shape.slots} * shape.round_tokens * row_bytes;
  const auto take = [&](i64 count, i64 size) {
    return std::exchange(bytes, round_up(bytes + count * size, kRegionAlignment));
  };
  take(1, sizeof(Control));
  peers = take(shape.ranks, sizeof(Peer));
  outboxes = take(shape.nodes, sizeof(Outbox));
  addresses = take(shape.experts, sizeof(ExpertAddress));
  lane_sources = take(shape.lanes, sizeof(i32));
  lanes = take(shape.lanes, lane_bytes);
  outgoing_lanes = take(shape.nodes - 1, lane_bytes);
  rank_sums = take(i64{shape.lanes} * shape.members, sum_ring_bytes);
  node_sums = take(shape.nodes > 1 ? shape.nodes : 0, sums_bytes);
  outgoing_sums = take(shape.lanes - 1, sums_bytes);
}

WindowMap::WindowMap(const Group& group, int rank, std::span<std::byte* const> windows)
    : layout(group, rank),
      window(reinterpret_cast<u8*>(windows[rank])),
      exchanges(std::ranges::count(windows, nullptr) > 0),
      lane_sources(group.lanes(rank)),
      shape(layout.shape) {
  const auto window_of = [&](int peer) { return reinterpret_cast<u8*>(windows[peer]); };
  const auto lane_at = [&](int forwarder, int source) {
    return window_of(forwarder) + WindowLayout(group, forwarder).lanes +
           lane_of(group, forwarder, source) * layout.lane_bytes;
  };
  const i64 row_bytes = group.sum_row().stride();
  int place = 0;
  for (int source = 0; source < shape.ranks; ++source) {
    const int forwarder = group.forwarder(source, shape.node);
    const WindowLayout theirs(group, forwarder);
    const i64 ring = i64{lane_of(group, forwarder, source)} * shape.members + group.member_of(rank);
    Peer peer{.control = reinterpret_cast<Control*>(window_of(source)),
              .lane = lane_at(forwarder, source),
              .rank_sums = window_of(forwarder) + theirs.rank_sums + ring * layout.sum_ring_bytes,
              .node_sums = nullptr,
              .lane_index = lane_of(group, rank, source),
              .first_place = place,
              .experts = static_cast<i32>(group.experts_of(source).size())};
    if (peer.lane_index >= 0 && peer.control == nullptr) {
      peer.node_sums =
          window + layout.outgoing_sums + row_bytes +
          among_others(peer.lane_index, lane_of(group, rank, rank)) * layout.sums_bytes;
    } else if (peer.lane_index >= 0 && shape.nodes > 1) {
      peer.node_sums = window_of(source) + WindowLayout(group, source).node_sums + row_bytes +
                       shape.node * layout.sums_bytes;
    }
    place += peer.experts;
    peers.push_back(peer);
  }
  for (int node = 0; node < shape.nodes; ++node) {
    const int forwarder = group.forwarder(rank, node);
    const bool is_exchanged = windows[forwarder] == nullptr;
    outboxes.push_back({is_exchanged ? window + layout.outgoing_lanes +
                                           among_others(node, shape.node) * layout.lane_bytes
                                     : lane_at(forwarder, rank),
                        forwarder, is_exchanged});
  }
  for (int expert = 0; expert < shape.experts; ++expert) {
    const Seat seat = group.seat_of(expert);
    addresses.push_back({outboxes[seat.node()].lane, seat,
                         peers[group.options().placement[expert]].first_place + seat.expert()});
  }
  shape.control = reinterpret_cast<Control*>(window);
  shape.peers = reinterpret_cast<const Peer*>(window + layout.peers);
  shape.outboxes = reinterpret_cast<const Outbox*>(window + layout.outboxes);
  shape.addresses = reinterpret_cast<const ExpertAddress*>(window + layout.addresses);
  shape.lane_sources = reinterpret_cast<const i32*>(window + layout.lane_sources);
  shape.compacts = exchanges && group.options().exact;
}

void WindowMap::upload(int device) const {
  const auto copy = [&](i64 offset, const auto& table) {
    gpu::copy_to_device(device, window + offset, table.data(), std::span(table).size_bytes());
  };
  copy(layout.peers, peers);
  copy(layout.outboxes, outboxes);
  copy(layout.addresses, addresses);
  copy(layout.lane_sources, lane_sources);
}

u8* WindowMap::node_sums(int node) const {
  return window + layout.node_sums + node * layout.sums_bytes +
         layout.sums_bytes / (1 + shape.round_tokens);
}

}  // namespace sparsetile::moe
