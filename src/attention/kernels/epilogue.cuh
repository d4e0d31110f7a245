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

/// How a warp shares out its staged rows.
class WriterLanes {
 public:
  /// Where this lane stages a slab's `step`th 16 columns.
  ST_DEVICE u32 fragment_offset(int step) const {
    return piece_offset(warp() * kWarpRows + lane() % 16, lane() / 16) ^ (step * 2 * kPieceBytes);
  }

 protected:
  static constexpr int kRowPieces = kSlabColumns / kPieceColumns;
  static constexpr int kRowsAtOnce = kWarpThreads / kRowPieces;
  static constexpr int kRounds = kWarpRows / kRowsAtOnce;

  ST_DEVICE int piece() const { return lane() % kRowPieces; }
  ST_DEVICE int first_row() const { return lane() / kRowPieces; }

  /// The staged rows of this warp, in its warpgroup's slab.
  ST_DEVICE const u8* staged_piece(const u8* staging, u32 row, u32 piece) const {
    return staging + warp() * kWarpRows * kSlabRowBytes + row * kSlabRowBytes +
           (piece ^ row % 8) * kPieceBytes;
  }

 private:
  ST_DEVICE int lane() const { return thread_ & (kWarpThreads - 1); }
  ST_DEVICE int warp() const { return (thread_ & (kGroupThreads - 1)) / kWarpThreads; }

  /// Blackwell's code would keep the addresses in registers all through the steps, and spill.
  int thread_ = kArch < 100 ? ptx::thread_index() : static_cast<int>(opaque(ptx::thread_index()));
};

/// Writes staged slabs to an aligned out. A lane has the same piece of every fourth row.
class PieceWriter : public WriterLanes {
 public:
  ST_DEVICE PieceWriter(const Results& results, const Item& item, int strip)
      : columns_(results.columns - item.column - piece() * kPieceColumns),
        rows_(item.rows - strip * kWarpRows - first_row()) {
    const auto head_stride = static_cast<u32>(results.out.strides[2]);
    const u32 query_stride =
        static_cast<u32>(results.out.strides[1]) - item.packing.heads * head_stride;
    u16* first = static_cast<u16*>(results.out.data) + item.out;
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int row = strip * kWarpRows + first_row() + i * kRowsAtOnce;
      targets_[i] = first + (row * head_stride + item.packing.query(row) * query_stride +
                             piece() * kPieceColumns);
    }
  }

  /// `column` is the slab's first, within the item.
  ST_DEVICE void write(const u8* staging, int column) const {
    Words4 pieces[kRounds];
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      pieces[i] = *reinterpret_cast<const Words4*>(
          staged_piece(staging, first_row() + i * kRowsAtOnce, piece()));
    }
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (i * kRowsAtOnce < rows_ && column < columns_) {
        *reinterpret_cast<Words4*>(targets_[i] + column) = pieces[i];
      }
    }
  }

 private:
  int columns_;
  int rows_;
  u16* targets_[kRounds];
};

/// Writes staged slabs to any out. Eight lanes share every fourth row, a word or a number at a
/// time.
class NumberWriter : public WriterLanes {
 public:
  ST_DEVICE NumberWriter(const Results& results, const Item& item, int strip)
      : results_(results),
        columns_(results.columns - item.column),
        rows_(item.rows - strip * kWarpRows - first_row()) {
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int row = strip * kWarpRows + first_row() + i * kRowsAtOnce;
      offsets_[i] = item.out + row_offset(results.out, item.packing, row);
    }
  }

  ST_DEVICE void write(const u8* staging, int column) const {
    results_.has_words ? write_as<u32>(staging, column) : write_as<u16>(staging, column);
  }

 private:
  template <class T>
  ST_DEVICE void write_as(const u8* staging, int first_column) const {
    constexpr u32 kColumns = sizeof(T) / 2;
    ST_NO_UNROLL
    for (u32 own = piece() * kColumns; own < kSlabColumns; own += kRowPieces * kColumns) {
      const int column = first_column + static_cast<int>(own);
      const i64 offset = column * results_.out.strides[3];
      T values[kRounds];
      ST_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        values[i] = *reinterpret_cast<const T*>(
            staged_piece(staging, first_row() + i * kRowsAtOnce, own / kPieceColumns) +
            own % kPieceColumns * sizeof(u16));
      }
      ST_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        if (i * kRowsAtOnce < rows_ && column < columns_) {
          *reinterpret_cast<T*>(static_cast<u16*>(results_.out.data) + (offsets_[i] + offset)) =
              values[i];
        }
      }
    }
  }

  const Results& results_;
  int columns_;
  int rows_;
  i64 offsets_[kRounds];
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

template <class Block, class Writer>
ST_DEVICE void store_slabs(const float (&out)[Block::kWidth / 2], const Writer& writer) {
  const u32 staging = Block::staging();
  ST_UNROLL
  for (int slab = 0; slab < Block::kWidthSlabs; ++slab) {
    ST_UNROLL
    for (int k = 0; k < kSlabSteps; ++k) {
      u32 fragment[4];
      pack_fragment<Block::kType>(fragment, out, slab * kSlabSteps + k);
      ptx::store_matrices(Block::address(staging) + writer.fragment_offset(k), fragment);
    }
    ptx::sync_warp();
    writer.write(Block::at(staging), slab * kSlabColumns);
    ptx::sync_warp();
  }
}

template <class Block>
ST_DEVICE void store_results(const AttentionParams& params, const Item& item,
                             const float (&out)[Block::kWidth / 2], int strip) {
  if (!item.split && params.results.aligned) {
    store_slabs<Block>(out, PieceWriter(params.results, item, strip));
  } else if (item.split) {
    store_partial_sums(params.partials, item, out, strip);
  } else {
    store_slabs<Block>(out, NumberWriter(params.results, item, strip));
  }
}

}  // namespace sparsetile::attn
