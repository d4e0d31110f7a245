#pragma once

// Items, their queries' places in their sequences, and the rows that those queries see.

#include "device/ptx/copy.cuh"
#include "device/view.cuh"
#include "device/warp.cuh"
#include "mla/kernels/storage.h"

namespace sparsetile::mla {

ST_DEVICE Item decode_item(const Tiling& tiling, u32 index) {
  const u32 unit = tiling.by_head_blocks.divide(index);
  const u32 sequence_group = tiling.by_query_tiles.divide(unit);
  return {static_cast<i32>(tiling.by_groups.divide(sequence_group)),
          static_cast<i32>(tiling.by_query_tiles.remainder(unit)) * tiling.tile_queries,
          static_cast<u16>(tiling.by_groups.remainder(sequence_group)),
          static_cast<u16>(tiling.by_head_blocks.remainder(index) * tiling.tile_heads)};
}

/// The item's queries that exist: the last tile of a sequence may be short.
ST_DEVICE int queries_in(const Tiling& tiling, const Item& item) {
  return device::clamp(tiling.queries - item.query, 0, tiling.tile_queries);
}

/// `kLanes` lanes call it together: one, or a whole warp.
template <int kLanes>
ST_DEVICE Place place_of(const Sequences& sequences, const Tiling& tiling, const Item& item) {
  if (sequences.q_starts.data == nullptr) return {item.batch, item.query, tiling.queries};
  const auto start = [&](int sequence) {
    const i64 value = device::load_integer(sequences.q_starts, sequence);
    return static_cast<i32>(device::clamp<i64>(value, 0, tiling.queries));
  };
  u32 begun = 0;
  ST_NO_UNROLL
  for (int i = device::lane_index() % kLanes; i <= sequences.count; i += kLanes) {
    begun += start(i) <= item.query ? 1 : 0;
  }
  ST_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) begun += ptx::shuffle_xor(begun, bit);
  const int sequence = static_cast<int>(begun) - 1;
  if (sequence < 0 || sequence >= sequences.count) return {-1, 0, 0};
  return {sequence, item.query - start(sequence), start(sequence + 1) - start(sequence)};
}

/// In dense attention: how many leading tokens the query `later` places after `place` sees.
ST_DEVICE i32 visible_tokens(const Picks& picks, const Place& place, int later) {
  if (place.sequence < 0) return 0;
  const i64 length =
      device::clamp<i64>(device::load_integer(picks.kv_lengths, place.sequence), 0, picks.range);
  const i64 hidden = picks.causal ? i64{place.queries} - 1 - place.position - later : 0;
  return static_cast<i32>(device::clamp<i64>(length - hidden, 0, length));
}

/// The quotient, held within 0 and 2^31 - 1. The built-in division needs too many registers.
ST_DEVICE i32 small_quotient(i64 dividend, i64 divisor) {
  i32 quotient = 0;
  ST_NO_UNROLL
  for (int bit = 30; bit >= 0; --bit) {
    if (dividend >> bit < divisor) continue;
    dividend -= divisor << bit;
    quotient |= 1 << bit;
  }
  return quotient;
}

/// In sparse attention: what the indices that a query may see lie below.
ST_DEVICE u32 visible_rows(const Picks& picks, const Sequences& sequences, const Place& place) {
  if (place.sequence < 0) return 0;
  if (!picks.causal) return picks.range;
  constexpr i64 kLimit = i64{1} << 62;
  const i64 offset = sequences.q_offsets.data == nullptr
                         ? sequences.q_offset
                         : device::clamp(device::load_integer(sequences.q_offsets, place.sequence),
                                         -kLimit, kLimit);
  const i64 tokens = offset + (place.position + 1);
  const i64 rows = picks.kv_stride == 1 ? tokens : small_quotient(tokens, picks.kv_stride);
  return static_cast<u32>(device::clamp<i64>(rows, 0, picks.range));
}

/// Reads integers from `offset(i)`, all in flight at once, where `wanted(i)`. One that is not
/// wanted, or not below `limit`, gives -1.
template <int kRank, int kCount, class Wanted, class Offset>
ST_DEVICE void read_below(i32 (&values)[kCount], const device::View<kRank>& view, u32 limit,
                          Wanted wanted, Offset offset) {
  const auto read = [&]<class Bits>(const Bits* data) {
    Bits bits[kCount];
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) bits[i] = wanted(i) ? data[offset(i)] : ~Bits{0};
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = bits[i] < limit ? static_cast<i32>(bits[i]) : -1;
  };
  if (view.type == device::Scalar::kInt64) {
    read(static_cast<const u64*>(view.data));
  } else {
    read(static_cast<const u32*>(view.data));
  }
}

/// Turns a sequence's positions into slots, if the source has a block table.
template <int kCount>
ST_DEVICE void to_slots(i32 (&rows)[kCount], const Picks& picks, int sequence) {
  if (picks.block_table.data == nullptr) return;
  const device::Divisor& size = picks.page_size;
  i32 pages[kCount];
  read_below(
      pages, picks.block_table, picks.pages, [&](int i) { return rows[i] >= 0; },
      [&](int i) { return device::offset_of(picks.block_table, sequence, size.divide(rows[i])); });
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) {
    rows[i] = pages[i] < 0
                  ? -1
                  : static_cast<i32>(rows[i] + (pages[i] - size.divide(rows[i])) * size.value);
  }
}

/// Calls `action` with the rows of an item's union.
template <class Action>
ST_DEVICE void with_union_rows(const Unions& unions, i64 item, Action action) {
  if (!device::kIsHopper && unions.short_rows) {
    action(static_cast<short*>(unions.rows) + item * unions.capacity);
  } else {
    action(static_cast<i32*>(unions.rows) + item * unions.capacity);
  }
}

/// One query's list of indices.
class PickList {
 public:
  ST_DEVICE PickList(const Picks& picks, const Item& item, u32 visible)
      : indices_(picks.indices),
        start_(device::offset_of(picks.indices, item.batch, item.query, item.group)),
        end_(visible == 0 ? 0 : picks.count),
        visible_(visible) {
    if (picks.lengths.data != nullptr) {
      end_ = static_cast<int>(
          device::clamp<i64>(device::load_integer(picks.lengths, item.batch, item.query), 0, end_));
    }
  }

  ST_DEVICE int end() const { return end_; }
  ST_DEVICE void end_at(int entry) { end_ = entry < end_ ? entry : end_; }

  /// A whole warp asks the entries from `first` on into L2.
  ST_DEVICE void prefetch(int first) const {
    constexpr int kLineEntries = 32;
    const int bytes = indices_.type == device::Scalar::kInt64 ? 8 : 4;
    ST_NO_UNROLL
    for (int entry = first + device::lane_index() * kLineEntries; entry < end_;
         entry += device::kWarpThreads * kLineEntries) {
      ptx::prefetch(static_cast<const u8*>(indices_.data) +
                    (start_ + entry * indices_.strides[3]) * bytes);
    }
  }

  /// Reads the entries `first`, `first + kSpacing` and so on. One that is absent, hidden or past
  /// the end gives -1.
  template <int kSpacing, int kCount>
  ST_DEVICE void read(i32 (&rows)[kCount], int first) const {
    const i64 stride = indices_.strides[3];
    const i64 offset = start_ + first * stride;
    read_below(
        rows, indices_, visible_, [&](int i) { return i * kSpacing < end_ - first; },
        [&](int i) { return offset + i * kSpacing * stride; });
  }

 private:
  const device::View<4>& indices_;
  i64 start_;
  int end_;
  u32 visible_;
};

}  // namespace sparsetile::mla
