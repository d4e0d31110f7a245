#pragma once

// The first step of a round of dispatch. It puts each token, quantised if asked, once into the
// outbox of each node that it needs. A warp takes a piece of a token at a time. In the first round
// the last block also writes the manifest.

#include "device/quantise.cuh"
#include "moe/kernels/manifest.cuh"

namespace sparsetile::moe {

using device::Words4;

/// A lane's part of a piece of a token, as `kVectors` 16-byte vectors that lie a warp apart.
template <bool kAligned>
class TokenPiece {
 public:
  /// Converting to e4m3 without its instruction takes registers.
  static constexpr int kVectors = !kAligned ? 1 : (device::kHasFp8 ? 8 : 4);
  static constexpr int kBytes = kVectors * kWarpVectorBytes;

  static ST_DEVICE int element_bytes(const SendParams& params) {
    return params.x.type == device::Scalar::kFloat8E4M3 ? 1 : 2;
  }

  ST_DEVICE TokenPiece(const SendParams& params, int token, int piece)
      : first_(piece * kBytes + lane_index() * 16),
        end_(params.shape.hidden * element_bytes(params)) {
    const int size = element_bytes(params);
    const u8* const row =
        static_cast<const u8*>(params.x.data) + token * params.x.strides[0] * size;
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      vectors_[i] = {};
      if constexpr (kAligned) {
        if (at(i) < end_) vectors_[i] = *reinterpret_cast<const Words4*>(row + at(i));
      } else {
        ST_UNROLL
        for (int byte = 0; byte < 16; ++byte) {
          if (at(i) + byte >= end_) break;
          const int column = (at(i) + byte) >> (size - 1);
          const u32 bits = row[column * params.x.strides[1] * size + (byte & (size - 1))];
          vectors_[i].word[byte / 4] |= bits << (byte % 4 * 8);
        }
      }
    }
  }

  /// Leaves in each vector its eight codes, and then its scale. The whole warp calls it.
  template <device::Half kType>
  ST_DEVICE void quantise() {
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const device::Chunk chunk = device::widen_chunk<kType>(vectors_[i]);
      const u32 exponent = device::group_exponent(chunk, kScaleColumns);
      const device::Words2 codes = device::quantise(chunk, exponent);
      vectors_[i] = {codes.word[0], codes.word[1], exponent << 23, 0};
    }
  }

  ST_DEVICE void store(u8* wire) const {
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (at(i) < end_) *reinterpret_cast<Words4*>(wire + at(i)) = vectors_[i];
    }
  }

  ST_DEVICE void store_quantised(u8* wire, const WireRow& format) const {
    auto* const scales = reinterpret_cast<u32*>(wire + format.words_at());
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int column = at(i) / 2;
      const u32* const words = vectors_[i].word;
      if (at(i) >= end_) break;
      *reinterpret_cast<device::Words2*>(wire + column) = {words[0], words[1]};
      if (column % kScaleColumns == 0) scales[column / kScaleColumns] = words[2];
    }
  }

 private:
  ST_DEVICE int at(int vector) const { return first_ + vector * kWarpVectorBytes; }

  const int first_;
  const int end_;
  Words4 vectors_[kVectors];
};

/// The caller's own scales, and the tags.
ST_DEVICE void pack_words(const SendParams& params, int token, u8* wire) {
  const WireRow& format = params.format;
  auto* const words = reinterpret_cast<u32*>(wire + format.words_at());
  const int first = params.scales.data == nullptr ? format.scales : 0;
  ST_NO_UNROLL
  for (int i = first + lane_index(); i < format.scales + format.tags; i += kWarpThreads) {
    words[i] = i < format.scales ? *device::address_of<u32>(params.scales, token, i)
                                 : *device::address_of<u32>(params.tags, token, i - format.scales);
  }
}

/// Where the token goes for the sake of expert `k`.
struct Destination {
  int node = -1;
  u8* wire = nullptr;
};

ST_DEVICE Destination find_destination(const SendParams& params, int token, int k) {
  const GroupShape& shape = params.shape;
  const ExpertAddress address = ExpertId::load(params, token, k, k < shape.top_k).address(shape);
  if (!address.seat.present()) return {};
  i64 position = token - params.round * shape.round_tokens;
  if (shape.compacts) {
    const auto* const entries = reinterpret_cast<const Entry*>(own_lane(shape) + shape.entries_at);
    position = entries[i64{token} * shape.top_k + k].position;
  }
  return {address.seat.node(),
          address.lane + shape.ring_at(params.round) + position * params.format.stride()};
}

/// Gives the number of rows that this warp began for other nodes.
template <bool kAligned>
ST_DEVICE u32 pack_tokens(const SendParams& params, int worker, int workers) {
  using Piece = TokenPiece<kAligned>;
  const GroupShape& shape = params.shape;
  const int pieces = ceil_div(shape.hidden * Piece::element_bytes(params), Piece::kBytes);
  const int tokens = shape.tokens_in(params.round, params.tokens);
  const bool quantises = params.cargo == Cargo::kFp8 && params.scales.data == nullptr;
  u32 crossings = 0;
  int index = worker / pieces;
  int part = worker % pieces;
  ST_NO_UNROLL
  while (index < tokens) {
    const int token = params.round * shape.round_tokens + index;
    Piece piece(params, token, part);
    const Destination mine = find_destination(params, token, lane_index());
    if (quantises && params.x.type == device::Scalar::kBFloat16) {
      piece.template quantise<device::Half::kBFloat16>();
    } else if (quantises) {
      piece.template quantise<device::Half::kFloat16>();
    }
    ST_NO_UNROLL
    for (u32 left = ptx::ballot(mine.node >= 0); left != 0;) {
      const int lane = ptx::lowest_bit(left);
      const int node = ptx::shuffle(mine.node, lane);
      u8* const wire = shuffle_pointer(mine.wire, lane);
      left &= ptx::ballot(mine.node != node);
      if (quantises) {
        piece.store_quantised(wire, params.format);
      } else {
        piece.store(wire);
      }
      if (part != 0) continue;
      pack_words(params, token, wire);
      crossings += node == shape.node ? 0 : 1;
    }
    part += workers;
    index += part / pieces;
    part %= pieces;
  }
  return crossings;
}

ST_DEVICE void pack_round(const SendParams& params) {
  // Among many blocks, the manifest is work enough for one.
  const int blocks =
      ptx::block_count() - (params.writes_manifest && ptx::block_count() >= 8 ? 1 : 0);
  if (ptx::block_index() >= blocks || params.cargo == Cargo::kNothing) return;
  const int worker = device::warp_index() * blocks + ptx::block_index();
  const u32 crossings = params.aligned ? pack_tokens<true>(params, worker, blocks * kStepWarps)
                                       : pack_tokens<false>(params, worker, blocks * kStepWarps);
  if (lane_index() == 0 && crossings > 0) {
    ptx::atomic_add(&params.shape.control->tallies[kCrossings], crossings);
  }
}

ST_DEVICE void stamp_outboxes(const SendParams& params, const Stamp& stamp) {
  const GroupShape& shape = params.shape;
  if (!params.orders.before_exchange || ptx::block_index() != 0) return;
  if (ptx::thread_index() >= shape.nodes) return;
  const Outbox outbox = shape.outboxes[ptx::thread_index()];
  if (outbox.is_exchanged) stamp_before(outbox.lane + shape.ring_at(params.round)) = stamp;
}

/// After an exchange, one block tells this node that the sources of its lanes have finished the
/// step before.
ST_DEVICE void relay(const SendParams& params, const Step& step) {
  const GroupShape& shape = params.shape;
  const int thread = ptx::thread_index();
  Fault fault;
  if (const int source = thread < shape.lanes ? shape.lane_sources[thread] : shape.rank;
      source != shape.rank) {
    u8* const rows = shape.peers[source].lane + shape.ring_at(params.round);
    fault = step.fault_of_crossing(stamp_before(rows), source);
    if (fault) declare_failure(shape, fault);
  }
  if (any_in_block(static_cast<bool>(fault)) || thread >= shape.ranks) return;
  Control* const peer = shape.peers[thread].control;
  if (peer == nullptr) return;
  ptx::fence_system();
  ST_NO_UNROLL
  for (int lane = 0; lane < shape.lanes; ++lane) {
    const int source = shape.lane_sources[lane];
    if (source != shape.rank) ptx::store_signal(&peer->progress[source], 2 * step.number());
  }
}

ST_DEVICE void send(const SendParams& params) {
  const Step step(params.shape, params.orders);
  const bool is_sound = step.begin();
  stamp_outboxes(params, {step.number() + 1, 0, is_sound ? Fault{} : step.failure()});
  if (!is_sound) return;
  if (params.relays) relay(params, step);
  if (params.writes_manifest && ptx::block_index() == ptx::block_count() - 1) {
    ManifestWriter(params, reinterpret_cast<u32*>(ptx::shared_memory())).write(step.number() + 1);
  }
  if (!params.packs) return;
  pack_round(params);
  if (!step.finish()) return;
  const i64 crossings = step.take_tally(kCrossings);
  ByteCounts& bytes = params.shape.control->dispatch_bytes;
  bytes.payload += crossings * params.format.payload_bytes();
  bytes.wire += params.cost.fixed + crossings * params.cost.per_row;
}

}  // namespace sparsetile::moe
