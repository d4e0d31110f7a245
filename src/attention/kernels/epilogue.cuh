#pragma once

// How an item's results leave the block. Each warp turns its own 16 rows through shared memory into
// 16-byte stores, so no warp waits for another, and a tile may end at any row.

#include "attention/kernels/block.cuh"
#include "device/softmax.cuh"

namespace sparsetile::attn {

/// Takes a thread's share of its two rows, stores their lse, and gives the factors that normalise
/// them.
ST_DEVICE void finish_rows(const AttentionParams& params, const Item& item, SoftmaxRow (&rows)[2],
                           float (&normalisers)[2]) {
  const float sink = item.sink;
  ST_UNROLL
  for (int half = 0; half < 2; ++half) rows[half].sum = sum_over_lanes<1, 4>(rows[half].sum);
  // The four lanes that share the rows take one each.
  const int half = lane_index() % 2;
  const float lse = (half == 0 ? SoftmaxRow{rows[0]} : SoftmaxRow{rows[1]}).lse(sink);
  const int row = tile_row(half);
  const i64 offset = item.lse + row * params.lse.strides[1];
  const int rows_stored = item.column == 0 && lane_index() % 4 < 2 ? item.rows : 0;
  if (row < rows_stored) static_cast<float*>(params.lse.data)[offset] = lse;
  normalisers[0] = rows[0].normaliser(sink);
  normalisers[1] = rows[1].normaliser(sink);
}

/// A lane's share of its warp's rows in each slab of out: the same piece of every fourth row.
class ResultWriter {
 public:
  ST_DEVICE ResultWriter(const AttentionParams& params, const Item& item, const u8* staging)
      : params_(params), staging_(staging) {
    const int row = consumer_warp() * kWarpRows + lane_index() / kPieces;
    const int column = lane_index() % kPieces * kPieceColumns;
    rows_ = item.rows - row;
    columns_ = params.v.columns - item.column - column;
    out_ = address_of<u16>(params.out, 0, row, 0, column) + item.out;
  }

  /// `column` is the staged slab's first, within the item.
  ST_DEVICE void write(int column) const {
    const bool whole_pieces = params_.aligned_out && column + kPieceColumns <= columns_;
    if (whole_pieces && rows_ > kWarpRows - kRowsAtOnce) {
      ST_UNROLL
      for (int row = 0; row < kWarpRows; row += kRowsAtOnce) write_piece(row, column);
      return;
    }
    ST_NO_UNROLL
    for (int row = 0; row < kWarpRows && row < rows_; row += kRowsAtOnce) {
      if (whole_pieces) {
        write_piece(row, column);
        continue;
      }
      ST_NO_UNROLL
      for (int i = 0; i < kPieceColumns && column + i < columns_; ++i) {
        row_at(row)[(column + i) * params_.out.strides[3]] = staged(row)[i];
      }
    }
  }

 private:
  static constexpr int kPieces = kSlabColumns / kPieceColumns;
  static constexpr int kRowsAtOnce = kWarpThreads / kPieces;

  ST_DEVICE void write_piece(int row, int column) const {
    *reinterpret_cast<Words4*>(row_at(row) + column) =
        *reinterpret_cast<const Words4*>(staged(row));
  }

  ST_DEVICE u16* row_at(int row) const { return out_ + row * params_.out.strides[1]; }

  ST_DEVICE const u16* staged(int row) const {
    const int first = warp_in_group() * kWarpRows + lane_index() / kPieces;
    return reinterpret_cast<const u16*>(staging_ +
                                        piece_offset(first + row, lane_index() % kPieces));
  }

  const AttentionParams& params_;
  const u8* staging_;
  u16* out_;
  int rows_;
  int columns_;
};

template <class Block>
ST_DEVICE void store_results(const AttentionParams& params, const Item& item,
                             const float (&out)[Block::kWidth / 2]) {
  const u32 staging = Block::staging();
  const ResultWriter writer(params, item, Block::at(staging));
  ST_UNROLL
  for (int slab = 0; slab < Block::kWidthSlabs; ++slab) {
    ST_UNROLL
    for (int k = 0; k < kSlabSteps; ++k) {
      u32 fragment[4];
      pack_fragment<Block::kType>(fragment, out, slab * kSlabSteps + k);
      ptx::store_matrices(fragment_address(Block::address(staging), k), fragment);
    }
    ptx::sync_warp();
    writer.write(slab * kSlabColumns);
    ptx::sync_warp();
  }
}

}  // namespace sparsetile::attn
