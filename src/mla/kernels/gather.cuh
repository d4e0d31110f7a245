#pragma once

// The producer warpgroup: the planner, and a gatherer for each chunk.

#include "device/ptx/copy.cuh"
#include "mla/kernels/block.cuh"
#include "mla/kernels/planner.cuh"

namespace sparsetile::mla {

ST_DEVICE ptx::BoxOrigin slab_origin(const Item& item, int slab) {
  return {{item.batch, item.query, item.group, item.head, slab * kSlabColumns}};
}

/// Eight lanes copy a slab's 128 bytes of one row, so a warp works on four rows at a time.
template <class Shape, class Block, int kChunk>
class Gatherer {
 public:
  ST_DEVICE static void run(const AttentionParams& params) {
    const auto ring = Block::template ring<kChunk>();
    for (u32 step = 0;; ++step) {
      const u32 flags = Block::await_step(step);
      ring.acquire(step);
      if (flags & Step::kKeys) gather_keys(params.kv, step);
      if (flags & Step::kStart) load_queries(params, step);
      if constexpr (Shape::kAlignedKeys) {
        ptx::arrive_after_copies(ring.full_barrier(step));
      } else {
        ptx::fence_async_proxy();
        ptx::mbarrier_arrive(ring.full_barrier(step));
      }
      Block::queue().release(step);
      if (!(flags & (Step::kKeys | Step::kStart))) {
        ring.wait(step);  // the arrivals must not outlive their threads
        return;
      }
    }
  }

 private:
  static constexpr int kColumns = columns_in_chunk(Shape::kHeadDim, kChunk);
  static constexpr int kSlabs = slabs_in_chunk(Shape::kHeadDim, kChunk);
  static constexpr int kLaneRows = kTileKeys / 4;

  ST_DEVICE static void load_queries(const AttentionParams& params, u32 step) {
    if (lane_index() != 0) return;
    const u32 barrier = Block::template ring<kChunk>().full_barrier(step);
    const u32 target = Block::address(Block::template buffer<kChunk>(step));
    const int rows = params.tiling.tile_queries * params.tiling.tile_heads;
    ptx::mbarrier_expect_bytes(barrier, kSlabs * rows * kSlabRowBytes);
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::tensor_load(target + slab * kSlabBytes, params.q,
                       slab_origin(Block::entry(step).item, kChunk * kChunkSlabs + slab), barrier);
    }
  }

  ST_DEVICE static void gather_keys(const View<4>& kv, u32 step) {
    const Step& entry = Block::entry(step);
    const int piece = lane_index() % 8;
    const int first_row = lane_index() / 8 * kLaneRows;
    const int first_column = kChunk * kChunkColumns + piece * kPieceColumns;
    const u16* keys = address_of<const u16>(kv, entry.item.batch, 0, entry.item.group);
    const u32 target = Block::template buffer<kChunk>(step) + piece_offset(first_row, piece);
    if constexpr (Shape::kAlignedKeys) {
      copy_rows(Block::address(target), keys + first_column, static_cast<i32>(kv.strides[1] * 2),
                entry.rows + first_row);
    } else {
      copy_rows_by_element(target, keys + first_column * kv.strides[3], kv, entry.rows + first_row);
    }
  }

  /// Whether this lane's piece of a slab lies within the head.
  ST_DEVICE static bool has_piece(int slab) {
    return (slab + 1) * kSlabColumns <= kColumns ||
           slab * kSlabColumns + lane_index() % 8 * kPieceColumns < kColumns;
  }

  /// The same piece, `row` rows below a row that 8 divides.
  ST_DEVICE static u32 below(u32 piece, int row) {
    return (piece ^ (row % 8 * kPieceBytes)) + row * kSlabRowBytes;
  }

  // Absent rows become zeros: their weights are 0, but 0 times stale NaN would not be.
  ST_DEVICE static void copy_rows(u32 target, const u16* keys, i32 row_bytes, const i32* rows) {
    ST_UNROLL
    for (int first = 0; first < kLaneRows; first += 4) {
      const Words4 four = *reinterpret_cast<const Words4*>(rows + first);
      ST_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto row = static_cast<i32>(four.word[i]);
        const u8* source = reinterpret_cast<const u8*>(keys) + i64{row} * row_bytes;
        ST_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          if (!has_piece(slab)) continue;
          ptx::copy_async(below(target, first + i) + slab * kSlabBytes,
                          source + i64{slab} * kSlabRowBytes, row >= 0);
        }
      }
    }
  }

  ST_DEVICE static void copy_rows_by_element(u32 target, const u16* keys, const View<4>& kv,
                                             const i32* rows) {
    ST_NO_UNROLL
    for (int i = 0; i < kLaneRows * kSlabs; ++i) {
      const int row = i % kLaneRows;
      const int slab = i / kLaneRows;
      if (!has_piece(slab)) continue;
      Words4 piece = {};
      if (rows[row] >= 0) {
        const u16* source = keys + offset_of(kv, 0, rows[row], 0, slab * kSlabColumns);
        ST_UNROLL
        for (int column = 0; column < kPieceColumns; ++column) {
          piece.word[column / 2] |= u32{source[column * kv.strides[3]]} << (column % 2 * 16);
        }
      }
      *reinterpret_cast<Words4*>(Block::at(below(target, row) + slab * kSlabBytes)) = piece;
    }
  }
};

template <class Shape, class Block>
ST_DEVICE void produce(const AttentionParams& params) {
  switch (warp_index()) {
    case 0:
      return Planner<Block>(params).run();
    case 1:
      return Gatherer<Shape, Block, 0>::run(params);
    case 2:
      return Gatherer<Shape, Block, 1>::run(params);
    default:
      return Gatherer<Shape, Block, 2>::run(params);
  }
}

}  // namespace sparsetile::mla
