#pragma once

// The schedule of a small batch (see Spans in params.h).

#include "device/ptx/grid.cuh"
#include "mla/kernels/picks.cuh"

namespace sparsetile::mla {

ST_DEVICE i32 unit_start(const Spans& spans, int unit) {
  return spans.starts == nullptr ? unit * static_cast<i32>(spans.unit_cost.value)
                                 : spans.starts[unit];
}

ST_DEVICE i32 span_length(const Spans& spans, const Tiling& tiling) {
  return spans.starts == nullptr ? spans.length : spans.starts[tiling.units + 1];
}

/// The unit in which a team's span begins; past the last unit for an empty span.
ST_DEVICE i32 span_owner(const Spans& spans, int team) {
  return spans.starts == nullptr ? static_cast<i32>(spans.unit_cost.divide(team * spans.length))
                                 : spans.owners[team];
}

ST_DEVICE i32 partial_slot(int block, bool begins_item) {
  return 2 * block + (begins_item ? 1 : 0);
}

/// Offsets in Partials::sums.
ST_DEVICE i32 partial_row(const Tiling& tiling, i32 slot, int row, int value_dim) {
  return (slot * tiling.row_groups() + (row >> 3)) * 8 * value_dim + (row & 7) * 8;
}
constexpr i32 partial_column(int column) { return (column >> 3) * 64 + (column & 7); }

/// Measures the units of dense attention, whose lengths only the device knows. One block, with a
/// thread for each unit.
ST_DEVICE void measure_spans(const SpanParams& params) {
  ptx::admit_next_kernel();
  auto& scratch =
      *reinterpret_cast<u32(*)[kScheduleThreads / device::kWarpThreads]>(ptx::shared_memory());
  const Tiling& tiling = params.tiling;
  const Spans& spans = params.spans;
  const int unit = ptx::thread_index();
  i32 cost = 0;
  if (unit < tiling.units) {
    const Item item = decode_item(tiling, unit * tiling.head_blocks);
    const Place place = place_of<1>(params.sequences, tiling, item);
    // Beginning and ending an item takes about as long as a tile.
    cost = 1 + tiles_of(visible_tokens(params.picks, place, queries_in(tiling, item) - 1));
  }
  const device::BlockSum sum = device::block_sum(cost, scratch);
  auto start = static_cast<i32>(sum.before);
  i32 length = (static_cast<i32>(sum.total) + spans.teams - 1) / spans.teams;
  // Where no unit is much longer than the rest, all count as the longest that serves, and stay
  // whole.
  const i32 rounds = (tiling.units + spans.teams - 1) / spans.teams;
  const i32 longest = (length + params.join_cost) / rounds;
  if (!ptx::sync_threads_any(1, kScheduleThreads, cost > longest)) {
    cost = longest;
    start = unit * longest;
    length = rounds * longest;
  }
  if (unit > tiling.units) return;
  spans.starts[unit] = start;
  if (unit == tiling.units) spans.starts[unit + 1] = length;
  for (int team = (start + length - 1) / length; team < spans.teams; ++team) {
    if (unit < tiling.units && team * length >= start + cost) break;
    spans.owners[team] = unit;
  }
}

}  // namespace sparsetile::mla
