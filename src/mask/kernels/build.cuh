#pragma once

// Builds block lists. A thread block takes one row of blocks, and each of its 32 warps one column
// of every word of the bitmaps. Bounds decide most blocks; the rest are scanned until the function
// has both allowed and refused a pair. After one barrier a word, warp 0 writes its bits.

#include "device/warp.cuh"
#include "mask/kernels/operations.h"
#include "mask/kernels/params.h"
#include "mask/kernels/sequences.cuh"

namespace sparsetile::mask {

using device::kWarpThreads;
using device::lane_index;

template <class T>
ST_DEVICE T from_other_lane(T value, int lane_mask) {
  if constexpr (sizeof(T) == sizeof(u32)) {
    return ptx::shuffle_xor(value, lane_mask);
  } else {
    const u64 high = ptx::shuffle_xor(static_cast<u32>(value >> 32), lane_mask);
    return static_cast<T>(high << 32 | ptx::shuffle_xor(static_cast<u32>(value), lane_mask));
  }
}

template <class T>
ST_DEVICE Range<T> warp_hull(Range<T> range) {
  ST_UNROLL
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    range =
        hull(range, {from_other_lane(range.low, distance), from_other_lane(range.high, distance)});
  }
  return range;
}

/// The range of a function of one position. The whole warp calls it.
template <class Function>
ST_DEVICE auto measure(Integers positions, const Function& function) {
  using T = decltype(function(0));
  constexpr int kInFlight = 4;
  const i32 last = static_cast<i32>(positions.high);
  Range<T> range{};
  ST_NO_UNROLL
  for (i32 first = static_cast<i32>(positions.low); first <= last;
       first += kInFlight * kWarpThreads) {
    ST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const auto one = point(function(least(first + i * kWarpThreads + lane_index(), last)));
      const Range<T> narrow{static_cast<T>(one.low), static_cast<T>(one.high)};
      range = i == 0 && first == positions.low ? narrow : hull(range, narrow);
    }
  }
  range = warp_hull(range);
  return hull(point(range.low), point(range.high));
}

/// One row of blocks. It has no queries if it is padding between packed sequences.
struct Row {
  i64 at;
  i32 b;
  i32 h;
  i32 number;
  i32 q;
  i32 queries;
  i32 keys;
};

template <class Function>
struct ByFunction {
  ST_DEVICE static Kind kind(const BuildParams& params, const Row& row, i32 column) {
    const i32 first = column << params.blocks.column_shift;
    const i32 last = least(first + (1 << params.blocks.column_shift), row.keys) - 1;
    const Integers range = Function::bounds(params.captures, row.b, row.h,
                                            {row.q, row.q + row.queries - 1}, {first, last});
    if (range.high == 0) return Kind::kEmpty;
    if (range.low == 1) return Kind::kFull;

    // A lane has a query. Queries and keys come from both ends, since corners differ most often.
    constexpr int kHalfWarp = kWarpThreads / 2;
    u32 allowed = 0;
    u32 refused = 0;
    ST_NO_UNROLL
    for (i32 done = 0; 2 * done < row.queries; done += kHalfWarp) {
      const i32 inward = least(done + lane_index() % kHalfWarp, row.queries - 1);
      const i32 q = row.q + (lane_index() < kHalfWarp ? inward : row.queries - 1 - inward);
      ST_NO_UNROLL
      for (i32 low = first, high = last; low <= high; ++low, --high) {
        const bool at_low = Function::allows(params.captures, row.b, row.h, q, low);
        const bool at_high = Function::allows(params.captures, row.b, row.h, q, high);
        allowed |= ptx::ballot(at_low || at_high);
        refused |= ptx::ballot(!at_low || !at_high);
        if (allowed != 0 && refused != 0) return Kind::kPartial;
      }
    }
    return allowed != 0 ? Kind::kFull : Kind::kEmpty;
  }
};

struct AsGiven {
  ST_DEVICE static Kind kind(const BuildParams& params, const Row& row, i32 column) {
    return params.given.kind(row.b, row.h, row.number, column);
  }
};

/// Every thread calls it, each time with another `scratch`.
ST_DEVICE i32 block_least(i32 value, i32 (&scratch)[kWordColumns]) {
  value = warp_hull<i32>({value, value}).low;
  const int warp = device::warp_index();
  if (lane_index() == 0) scratch[warp] = value;
  ptx::sync_block();
  return warp_hull<i32>({scratch[lane_index()], scratch[lane_index()]}).low;
}

ST_DEVICE Row find_row(const BuildParams& params, BuildShared& shared) {
  const Blocks& blocks = params.blocks;
  const DeviceBatch& batch = params.batch;
  const i32 plane = ptx::block_index() / blocks.rows;
  Row row{0,
          plane / params.planes.heads,
          plane % params.planes.heads,
          ptx::block_index() % blocks.rows,
          0,
          0,
          0};
  row.at = row.b * blocks.batch_stride + row.h * blocks.head_stride + row.number;
  i32 q_begin = 0;
  if (blocks.packed) {
    // A sequence starts past this row if it would with the start of any sequence up to it.
    const auto start = [&](i32 b) { return read_clamped(batch.q_starts, b, 0, batch.queries); };
    i32 past = batch.count;
    ST_NO_UNROLL
    for (i32 b = ptx::thread_index(); b < batch.count; b += kBuildThreads) {
      past = least(past, most(b, row.number - (start(b) >> blocks.row_shift) + 1));
    }
    row.b = block_least(past, shared.extremes[0]) - 1;
    if (row.b < 0) return row;
    ST_NO_UNROLL
    for (i32 b = ptx::thread_index(); b <= row.b; b += kBuildThreads) {
      q_begin = most(q_begin, start(b));
    }
    q_begin = -block_least(-q_begin, shared.extremes[1]);
    row.number -= static_cast<i32>(packed_row(blocks.row_shift, row.b, q_begin));
  }
  const DeviceSequence sequence = sequence_at(batch, row.b, q_begin);
  const i64 first = i64{row.number} << blocks.row_shift;
  if (first >= sequence.queries) return row;
  row.q = sequence.q_offset + static_cast<i32>(first);
  row.queries = least(1 << blocks.row_shift, sequence.queries - static_cast<i32>(first));
  row.keys = sequence.keys;
  return row;
}

template <class Classifier>
ST_DEVICE void build_blocks(const BuildParams& params) {
  auto& shared = *reinterpret_cast<BuildShared*>(ptx::shared_memory());
  const Blocks& blocks = params.blocks;
  const Row row = find_row(params, shared);
  const int warp = device::warp_index();
  const u32 copies = params.planes.batch_copies * params.planes.head_copies;
  // A page table may be far wider than any sequence. The words past the keys need no barrier.
  const i32 last_word = ((row.keys - 1) >> blocks.column_shift) / kWordColumns;
  const i32 words = row.keys == 0 ? 0 : least(last_word + 1, blocks.words);
  ST_NO_UNROLL
  for (i32 word = words + ptx::thread_index(); word < blocks.words; word += kBuildThreads) {
    ST_NO_UNROLL
    for (u32 copy = 0; copy < copies; ++copy) {
      blocks.bits[copy_of(blocks, params.planes, row.at, copy) * blocks.words + word] = {};
    }
  }
  RowSpan span{};
  ST_NO_UNROLL
  for (i32 word = 0; word < words; ++word) {
    const i32 column = word * kWordColumns + warp;
    const bool exists = (column << blocks.column_shift) < row.keys;
    const Kind own = exists ? Classifier::kind(params, row, column) : Kind::kEmpty;
    if (lane_index() == 0) shared.kinds[word % 2][warp] = own;
    ptx::sync_block();
    if (warp != 0) continue;
    const Kind kind = shared.kinds[word % 2][lane_index()];
    const BlockBits bits{ptx::ballot(kind != Kind::kEmpty), ptx::ballot(kind == Kind::kFull)};
    extend(span, word, bits.visited);
    ST_NO_UNROLL
    for (u32 copy = lane_index(); copy < copies; copy += kWarpThreads) {
      blocks.bits[copy_of(blocks, params.planes, row.at, copy) * blocks.words + word] = bits;
    }
  }
  if (warp != 0) return;
  ST_NO_UNROLL
  for (u32 copy = lane_index(); copy < copies; copy += kWarpThreads) {
    blocks.spans[copy_of(blocks, params.planes, row.at, copy)] = span;
  }
}

}  // namespace sparsetile::mask
