#pragma once

// Writes -inf outside the windows. A block takes kFillColumns of one row.

#include "core/arithmetic.h"
#include "indexer/kernels/rows.cuh"

namespace sparsetile::indexer {

ST_DEVICE void fill_outside(const FillParams& params) {
  const i32 segments = ceil_div(params.rows.columns, kFillColumns);
  const Place place = place_of(params.rows, ptx::block_index() / segments);
  const Window window = block_window<kFillThreads>(params.rows, place);
  float* row = static_cast<float*>(params.scores.view.data) + offset_of(params.scores, place);
  const auto fill = [&](i32 from, i32 to) {
    for (i32 column = from + ptx::thread_index(); column < to; column += kFillThreads) {
      row[column * params.scores.view.strides[2]] = ptx::bits_to_float(kMinusInfinityBits);
    }
  };
  const i32 first = ptx::block_index() % segments * kFillColumns;
  const i32 last = least(first + kFillColumns, params.rows.columns);
  fill(first, least(window.start, last));
  fill(most(window.end, first), last);
}

}  // namespace sparsetile::indexer
