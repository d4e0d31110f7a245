#pragma once

// Joins the parts of the items that spans cut, in a fixed order. A block takes some columns of
// eight rows of one such item.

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

template <JoinShape kShape>
class RowJoin {
 public:
  ST_DEVICE RowJoin(const JoinParams& params, int row, int first_column)
      : params_(params), row_(row), first_column_(first_column) {}

  /// Adds the parts in the slots `slot_of(0)` to `slot_of(count - 1)`, all in flight at once.
  template <class SlotOf>
  ST_DEVICE void add(int count, SlotOf slot_of) {
    const Tiling& tiling = params_.tiling;
    PartialSoftmax parts[kShape.parts];
    Floats4 sums[kShape.parts][kShape.vectors] = {};
    ST_UNROLL
    for (int i = 0; i < kShape.parts; ++i) {
      parts[i] = {device::SoftmaxRow::kNoReference, -device::infinity(), 0};
      if (i >= count) continue;
      parts[i] = params_.partials.softmax[slot_of(i) * tiling.row_groups() * 8 + row_];
      const float* row =
          params_.partials.sums + partial_row(tiling, slot_of(i), row_, params_.value_dim);
      ST_UNROLL
      for (int v = 0; v < kShape.vectors; ++v) {
        if (has_columns(v))
          sums[i][v] = *reinterpret_cast<const Floats4*>(row + partial_column(column(v)));
      }
    }
    ST_UNROLL
    for (const PartialSoftmax& part : parts) softmax_.observe(part.peak);
    const float factor = softmax_.rebase(softmax_.peak);
    ST_UNROLL
    for (float& total : totals_) total *= factor;
    ST_UNROLL
    for (int i = 0; i < kShape.parts; ++i) {
      const float weight = ptx::exp2(parts[i].reference - softmax_.reference);
      softmax_.sum = ptx::fma(weight, parts[i].sum, softmax_.sum);
      ST_UNROLL
      for (int j = 0; j < 4 * kShape.vectors; ++j) {
        totals_[j] = ptx::fma(weight, sums[i][j / 4].value[j % 4], totals_[j]);
      }
    }
  }

  ST_DEVICE void store(const RowPlace& place) const {
    const float normaliser = finish_row(params_.results, place, softmax_, first_column_ == 0);
    const auto pair = [&](int j) -> u64 {
      const float low = totals_[j] * normaliser;
      const float high = totals_[j + 1] * normaliser;
      return params_.float16 ? ptx::pack<device::Half::kFloat16>(low, high)
                             : ptx::pack<device::Half::kBFloat16>(low, high);
    };
    u16* out = device::address_of<u16>(params_.out, place.batch, place.query, place.head);
    ST_UNROLL
    for (int v = 0; v < kShape.vectors; ++v) {
      if (!has_columns(v)) break;
      *reinterpret_cast<u64*>(out + column(v)) = pair(4 * v) | pair(4 * v + 2) << 32;
    }
  }

 private:
  ST_DEVICE int column(int vector) const { return first_column_ + 16 * vector; }
  /// `value_dim` is a multiple of 32.
  ST_DEVICE bool has_columns(int vector) const {
    return vector < 2 || column(vector) < params_.value_dim;
  }

  const JoinParams& params_;
  int row_;
  int first_column_;
  device::SoftmaxRow softmax_;
  float totals_[4 * kShape.vectors] = {};
};

template <int kShapeIndex>
ST_DEVICE void join_parts(const JoinParams& params) {
  constexpr JoinShape kShape = kJoinShapes[kShapeIndex];
  const Tiling& tiling = params.tiling;
  const int lane = device::lane_index();
  const int column_blocks = kShape.blocks(params.value_dim);
  const int row_group = ptx::block_index() / column_blocks;
  const int row = row_group % tiling.row_groups() * 8 + lane / 2 % 8;
  const int warp = (ptx::block_index() % column_blocks * kJoinThreads + ptx::thread_index()) /
                   device::kWarpThreads;
  const int column = warp * 16 * kShape.vectors + lane / 16 * 8 + lane % 2 * 4;
  const int candidate_item = row_group / tiling.row_groups();
  const auto head_block = static_cast<int>(tiling.by_head_blocks.remainder(candidate_item));
  // The spans were complete before the attention kernel let this one begin.
  const Parts parts = parts_of(params.spans, tiling,
                               static_cast<int>(tiling.by_head_blocks.divide(candidate_item)));
  const RowPlace place(tiling, decode_item(tiling, parts.unit * tiling.head_blocks + head_block),
                       row);
  const bool has_work = parts.count > 1 && place.exists && column < params.value_dim;
  // The first block always waits, so that this kernel never ends before that one.
  if (has_work || ptx::block_index() == 0) ptx::wait_for_previous_kernel();
  if (!has_work) return;

  RowJoin<kShape> join(params, row, column);
  ST_NO_UNROLL
  for (int first = 0; first < parts.count; first += kShape.parts) {
    join.add(parts.count - first, [&](int i) {
      return partial_slot((parts.first_team + first + i) * tiling.head_blocks + head_block,
                          first + i == 0);
    });
  }
  join.store(place);
}

}  // namespace sparsetile::mla
