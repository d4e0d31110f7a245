#pragma once

// How an item's results leave the block. Each warp turns its own 16 rows through shared memory into
// 16-byte stores, so no warp waits for another, and a tile may end at any row. A split item leaves
// its sums as they are, in float32, for join.cuh.

#include "attention/kernels/block.cuh"
#include "attention/kernels/results.cuh"
#include "device/softmax.cuh"

namespace sparsetile::attn {

/// Takes a thread's share of its two rows, stores their lse, and gives the factors that normalise
/// them.
template <class Block>
ST_DEVICE void finish_rows(const AttentionParams& params, const Item& item, SoftmaxRow (&rows)[2],
                           float (&normalisers)[2], int strip) {
  const Results& results = params.results;
  ST_UNROLL
  for (int half = 0; half < 2; ++half) rows[half].sum = sum_over_lanes<1, 4>(rows[half].sum);
  // Of the four lanes that share the rows, two take each.
  const int half = lane_index() % 2;
  const SoftmaxRow own = half == 0 ? SoftmaxRow{rows[0]} : SoftmaxRow{rows[1]};
  const int row = tile_row(half, strip);
  const bool stores = row < (item.column == 0 && lane_index() % 4 < 2 ? item.rows : 0);
  float normaliser = 1;
  if (item.split) {
    if (stores) params.partials.softmax[item.lse + row] = {own.reference, own.sum};
  } else {
    const float sink = sink_of(results, item.head + item.packing.head(row));
    const float lse = own.lse(sink);
    const i64 offset = item.lse + row_offset(results.lse, item.packing, row);
    if (stores) static_cast<float*>(results.lse.data)[offset] = lse;
    normaliser = own.normaliser(sink);
  }
  if constexpr (Block::kWidens) normaliser *= item.v_scale;
  const float other = ptx::shuffle_xor(normaliser, 1);
  normalisers[0] = half == 0 ? normaliser : other;
  normalisers[1] = half == 0 ? other : normaliser;
}

/// A lane's share of its warp's rows in each slab of out: the same piece of every fourth row.
class ResultWriter {
 public:
  ST_DEVICE ResultWriter(const Results& results, const Item& item, const u8* staging, int strip)
      : results_(results),
        staging_(staging),
        packing_(item.packing),
        first_row_(strip * kWarpRows + lane_index() / kPieces),
        rows_(item.rows - first_row_) {
    const int column = lane_index() % kPieces * kPieceColumns;
    columns_ = results.columns - item.column - column;
    out_ = address_of<u16>(results.out, 0, 0, 0, column) + item.out;
  }

  /// `column` is the staged slab's first, within the item.
  ST_DEVICE void write(int column) const {
    const bool whole_pieces = results_.aligned && column + kPieceColumns <= columns_;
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
        row_at(row)[(column + i) * results_.out.strides[3]] = staged(row)[i];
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

  ST_DEVICE u16* row_at(int row) const {
    return out_ + row_offset(results_.out, packing_, first_row_ + row);
  }

  ST_DEVICE const u16* staged(int row) const {
    const int first = warp_in_group() * kWarpRows + lane_index() / kPieces;
    return reinterpret_cast<const u16*>(staging_ +
                                        piece_offset(first + row, lane_index() % kPieces));
  }

  const Results& results_;
  const u8* staging_;
  Packing packing_;
  int first_row_;
  int rows_;
  u16* out_;
  int columns_;
};

template <int kCount>
ST_DEVICE void store_partial_sums(const Partials& partials, const Item& item,
                                  const float (&out)[kCount], int strip) {
  struct alignas(8) Pair {
    float value[2];
  };
  ST_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (tile_row(half, strip) >= item.rows) continue;
    float* row =
        partials.sums + item.out + (tile_row(half, strip) * partials.columns + fragment_column());
    ST_UNROLL
    for (int i = 2 * half; i < kCount; i += 4) {
      *reinterpret_cast<Pair*>(row + i / 4 * 8) = {{out[i], out[i + 1]}};
    }
  }
}

template <class Block>
ST_DEVICE void store_results(const AttentionParams& params, const Item& item,
                             const float (&out)[Block::kWidth / 2], int strip) {
  if (item.split) return store_partial_sums(params.partials, item, out, strip);
  const u32 staging = Block::staging();
  const ResultWriter writer(params.results, item, Block::at(staging), strip);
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
