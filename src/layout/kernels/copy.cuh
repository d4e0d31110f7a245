#pragma once

#include "layout/kernels/rows.cuh"

namespace sparsetile::layout {

struct RowCopier {
  const CopyParams& params;

  template <int kAxes>
  ST_DEVICE void operator()(const Row<kAxes>& row) const {
    const RowSpace& space = params.space;
    if (!row.exists) return;
    const u16* source = row_start<const u16>(params.source, row);
    u16* target = row_start<u16>(params.target, row);
    if (space.chunked) {
      for (i64 chunk = row.lane; chunk < space.width / kChunkElements; chunk += row.lanes) {
        reinterpret_cast<device::Words4*>(target)[chunk] =
            reinterpret_cast<const device::Words4*>(source)[chunk];
      }
    } else {
      // A load after a store would wait for it, so several go first.
      constexpr int kInFlight = 4;
      for (i64 first = row.lane; first < space.width; first += i64{kInFlight} * row.lanes) {
        u16 numbers[kInFlight] = {};
        ST_UNROLL
        for (i64 i = 0, column = first; i < kInFlight; ++i, column += row.lanes) {
          if (column < space.width) numbers[i] = source[column * params.source.column_stride];
        }
        ST_UNROLL
        for (i64 i = 0, column = first; i < kInFlight; ++i, column += row.lanes) {
          if (column < space.width) target[column * params.target.column_stride] = numbers[i];
        }
      }
    }
  }
};

ST_DEVICE void copy_rows(const CopyParams& params) {
  for_each_row(params.space, RowCopier{params});
}

}  // namespace sparsetile::layout
