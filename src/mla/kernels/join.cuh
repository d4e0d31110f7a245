#pragma once

// Joins the parts of the items that spans cut, in a fixed order. A block takes one row of one such
// item, and a thread four columns.

#include "mla/kernels/results.cuh"
#include "mla/kernels/spans.cuh"

namespace sparsetile::mla {

/// The blocks, one a team, that hold the parts of one item.
struct Parts {
  int unit;
  int first_team;
  int count;
};

/// A candidate is a unit or, where those are fewer, the end of a span. `count` is below 2 if it has
/// nothing to join.
ST_DEVICE Parts parts_of(const Spans& spans, const Tiling& tiling, int candidate) {
  const int units = tiling.units;
  const i32 length = span_length(spans, tiling);
  const bool by_unit = units < spans.teams;
  const int unit = by_unit ? candidate : span_owner(spans, candidate + 1);
  if (unit >= units) return {};
  const int first_team = unit_start(spans, unit) / length;
  if (!by_unit && first_team != candidate) return {};
  return {unit, first_team, (unit_start(spans, unit + 1) - 1) / length - first_team + 1};
}

struct alignas(16) Floats4 {
  float value[4];
};

ST_DEVICE void join_parts(const JoinParams& params) {
  using namespace device;  // NOLINT(google-build-using-namespace)
  constexpr int kInFlight = 8;
  const Tiling& tiling = params.tiling;
  const int row = ptx::block_index() % tiling.rows();
  const int head_block = ptx::block_index() / tiling.rows() % tiling.head_blocks;
  ptx::wait_for_previous_kernel();
  const Parts parts =
      parts_of(params.spans, tiling, ptx::block_index() / tiling.rows() / tiling.head_blocks);
  const RowPlace place(tiling, decode_item(tiling, parts.unit * tiling.head_blocks + head_block),
                       row);
  if (parts.count < 2 || !place.exists) return;

  const auto row_of_part = [&](int part) {
    const int block = (parts.first_team + part) * tiling.head_blocks + head_block;
    return partial_slot(block, part == 0) * tiling.rows() + row;
  };
  const int column = ptx::thread_index() * 4;
  const bool has_columns = column < params.value_dim;
  SoftmaxRow softmax;
  Floats4 total = {};
  for (int first = 0; first < parts.count; first += kInFlight) {
    Floats4 sums[kInFlight] = {};
    ST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= parts.count || !has_columns) continue;
      sums[i] = *reinterpret_cast<const Floats4*>(
          params.partials.sums + row_of_part(first + i) * params.value_dim + column);
    }
    // Each run of kInFlight lanes holds these parts' softmaxes.
    const int own = first + lane_index() % kInFlight;
    PartialSoftmax part = {SoftmaxRow::kNoReference, -infinity(), 0};
    if (own < parts.count) part = params.partials.softmax[row_of_part(own)];
    const float factor =
        softmax.rebase(ptx::max(softmax.peak, max_over_lanes<1, kInFlight>(part.peak)));
    const float weight = ptx::exp2(part.reference - softmax.reference);
    softmax.sum += sum_over_lanes<1, kInFlight>(weight * part.sum);
    ST_UNROLL
    for (float& value : total.value) value *= factor;
    ST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float part_weight = ptx::shuffle(weight, i);
      ST_UNROLL
      for (int j = 0; j < 4; ++j)
        total.value[j] = ptx::fma(part_weight, sums[i].value[j], total.value[j]);
    }
  }

  const float normaliser = finish_row(params.results, place, softmax, column == 0);
  const auto pair = [&](int j) -> u64 {
    const float low = total.value[j] * normaliser;
    const float high = total.value[j + 1] * normaliser;
    return params.float16 ? ptx::pack<Half::kFloat16>(low, high)
                          : ptx::pack<Half::kBFloat16>(low, high);
  };
  if (!has_columns) return;
  *reinterpret_cast<u64*>(address_of<u16>(params.out, place.batch, place.query, place.head) +
                          column) = pair(0) | pair(2) << 32;
}

}  // namespace sparsetile::mla
