#pragma once

// The end of an item's rows. A whole item stores its lse, and a part of one leaves its softmax and
// its float32 sums for join.cuh.

#include "mla/kernels/results.cuh"
#include "mla/kernels/spans.cuh"
#include "mla/kernels/steps.cuh"

namespace sparsetile::mla {

struct alignas(8) Floats2 {
  float low, high;
};

/// Ends the `row`th row of a boundary's finished item, given its softmax over this block's keys.
/// One thread of the row `stores`. Gives the factor for the row's sums.
ST_DEVICE float end_row(const AttentionParams& params, const Step& step, int row,
                        const SoftmaxRow& softmax, bool stores) {
  if (step.finished.partial == kWholeItem) {
    return finish_row(params.results, RowPlace(params.tiling, step.finished.item, row), softmax,
                      stores);
  }
  if (stores && row < params.tiling.rows()) {
    params.partials.softmax[step.finished.partial * params.tiling.row_groups() * 8 + row] = {
        softmax.reference, softmax.peak, softmax.sum};
  }
  return 1;
}

/// A row's partial sums, with column `c` at `partial_column(c)`; null for a row that the item
/// lacks.
template <class Shape>
ST_DEVICE float* partial_sums(const AttentionParams& params, i32 slot, int row) {
  if (row >= params.tiling.rows()) return nullptr;
  return params.partials.sums + partial_row(params.tiling, slot, row, Shape::kValueDim);
}

/// As end_row, for a row whose softmax is spread over four neighbouring lanes.
ST_DEVICE float end_spread_row(const AttentionParams& params, const Step& step, int row,
                               SoftmaxRow& softmax) {
  softmax.sum = sum_over_lanes<1, 4>(softmax.sum);
  softmax.peak = max_over_lanes<1, 4>(softmax.peak);
  return end_row(params, step, row, softmax, fragment_column() == 0);
}

/// Stores an accumulator's columns, which begin at `first_column`, as partial sums. This lane
/// holds `upper_row` and the row eight below it.
template <class Shape, int kCount>
ST_DEVICE void suspend_columns(const AttentionParams& params, i32 slot, const float (&sums)[kCount],
                               int first_column, int upper_row) {
  ST_UNROLL
  for (int half = 0; half < 2; ++half) {
    float* row = partial_sums<Shape>(params, slot, upper_row + 8 * half);
    if (row == nullptr) continue;
    ST_UNROLL
    for (int j = 0; j < kCount / 4; ++j) {
      if (first_column + 8 * j >= Shape::kValueDim) break;
      *reinterpret_cast<Floats2*>(row + fragment_column() +
                                  partial_column(first_column + 8 * j)) = {
          sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
    }
  }
}

}  // namespace sparsetile::mla
