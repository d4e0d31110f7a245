#pragma once

// The loader warps. A loader type has one function, which a whole warp calls:
//
//   load<kRows, kSlabs>(source, rows, buffer, barrier)
//
// It fills kSlabs slabs of kRows rows, with zeros past `rows.count` and past the last column, and
// makes kArrivals arrivals on the barrier. Rows past the count are never read, since 0 x NaN is
// NaN.

#include "attention/kernels/block.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/copy_word.cuh"

namespace sparsetile::attn {

struct Rows {
  int batch;
  int first;
  int count;
  int head;
  int column;
  bool read_once;
};

/// Loads by the copy engine. Its map is [B, L + 1, kRows, H, columns], where index (end, i) names
/// row end - kRows + i. A box that starts at i = kRows - count thus leaves the map after `count`
/// rows, and the engine writes the zeros, wherever in the tensor a sequence ends.
struct TensorLoader {
  static constexpr int kArrivals = 1;
  static constexpr int kRegisters = 40;

  template <int kRows, int kSlabs>
  ST_DEVICE static void load(const Source& source, const Rows& rows, u8* buffer, u32 barrier) {
    constexpr int kPitch = kRows * kSlabRowBytes;
    // A lane still waiting for the buffer would miss its phase once the copy had been consumed.
    ptx::sync_warp();
    if (lane_index() != 0) return;
    ptx::mbarrier_expect_bytes(barrier, kSlabs * kPitch);
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::tensor_load(ptx::shared_address(buffer) + slab * kPitch, source.map,
                       {rows.batch, rows.first + rows.count, kRows - rows.count, rows.head,
                        rows.column + slab * kSlabColumns},
                       barrier, rows.read_once ? ptx::kEvictFirst : ptx::kEvictNormal);
    }
    ptx::mbarrier_arrive(barrier);
  }
};

/// Loads from any address and with any strides. A lane moves two columns of each row: by cp.async
/// where they make an aligned word, and else, much more slowly, through registers.
struct NarrowLoader {
  static constexpr int kArrivals = kWarpThreads;
  static constexpr int kRegisters = 56;

  template <int kRows, int kSlabs>
  ST_DEVICE static void load(const Source& source, const Rows& rows, u8* buffer, u32 barrier) {
    ST_NO_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int column = rows.column + slab * kSlabColumns + 2 * lane_index();
      const int columns = source.columns - column;
      i64 offset = offset_of(source.view, rows.batch, rows.first, rows.head, column);
      ST_NO_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        u8* target = buffer + (slab * kRows + row) * kSlabRowBytes;
        if (source.aligned_words) {
          copy_words(source.view, offset, columns > 0 ? rows.count - row : 0, target);
        } else {
          copy_halves(source.view, offset, rows.count - row, columns, target);
        }
        offset += kRowsAtOnce * source.view.strides[1];
      }
    }
    if (source.aligned_words) {
      ptx::arrive_after_copies(barrier);
    } else {
      ptx::fence_async_proxy();
      ptx::mbarrier_arrive(barrier);
    }
  }

 private:
  /// The swizzle's period.
  static constexpr int kRowsAtOnce = 8;

  ST_DEVICE static u32 word_offset(int row) {
    return piece_offset(row, lane_index() / 4) + lane_index() % 4 * sizeof(u32);
  }

  ST_DEVICE static void copy_words(const View<4>& view, i64 offset, int rows, u8* target) {
    const u16* source = static_cast<const u16*>(view.data) + offset;
    ST_UNROLL
    for (int row = 0; row < kRowsAtOnce; ++row, source += view.strides[1]) {
      ptx::copy_word_async(ptx::shared_address(target) + word_offset(row), source, row < rows);
    }
  }

  ST_DEVICE static void copy_halves(const View<4>& view, i64 offset, int rows, int columns,
                                    u8* target) {
    const auto* data = static_cast<const u16*>(view.data);
    u32 pairs[kRowsAtOnce];
    ST_UNROLL
    for (int row = 0; row < kRowsAtOnce; ++row, offset += view.strides[1]) {
      const u32 low = row < rows && columns > 0 ? data[offset] : 0;
      const u32 high = row < rows && columns > 1 ? data[offset + view.strides[3]] : 0;
      pairs[row] = low | high << 16;
    }
    ST_UNROLL
    for (int row = 0; row < kRowsAtOnce; ++row) {
      *reinterpret_cast<u32*>(target + word_offset(row)) = pairs[row];
    }
  }
};

template <class Block, class Loader>
ST_DEVICE void load_queries(const AttentionParams& params) {
  u32 item = 0;
  for (u32 step = 0;; ++step) {
    const u32 flags = Block::await_step(step);
    if (flags & Step::kStop) return;
    const Item& queries = Block::entry(step).item;
    const Rows rows{queries.batch, queries.row, queries.rows, queries.head, 0, true};
    Block::queue().release(step);
    if (!(flags & Step::kFirst)) continue;
    Block::queries().acquire(item);
    Loader::template load<kTileQueries, Block::kDepthSlabs>(
        params.q, rows, Block::at(Block::query_buffer(item)), Block::queries().full_barrier(item));
    ++item;
  }
}

/// Calls `load(step, rows)` with the keys of each step, and the first column of its values.
template <class Block, class Load>
ST_DEVICE void for_each_key_tile(Load load) {
  for (u32 step = 0; !(Block::await_step(step) & Step::kStop); ++step) {
    const Step& entry = Block::entry(step);
    const Rows rows{entry.item.batch,  entry.item.key_row + entry.key,
                    entry.count,       entry.item.kv_head,
                    entry.item.column, false};
    Block::queue().release(step);
    load(step, rows);
  }
}

template <class Block, class Loader>
ST_DEVICE void load_keys(const AttentionParams& params) {
  for_each_key_tile<Block>([&](u32 step, Rows rows) {
    rows.column = 0;
    Block::keys().acquire(step);
    Loader::template load<Block::kKeys, Block::kDepthSlabs>(
        params.k, rows, Block::at(Block::key_buffer(step)), Block::keys().full_barrier(step));
  });
}

template <class Block, class Loader>
ST_DEVICE void load_values(const AttentionParams& params) {
  for_each_key_tile<Block>([&](u32 step, const Rows& rows) {
    Block::values().acquire(step);
    Loader::template load<Block::kKeys, Block::kWidthSlabs>(
        params.v, rows, Block::at(Block::value_buffer(step)), Block::values().full_barrier(step));
  });
}

}  // namespace sparsetile::attn
