#pragma once

// Column-major scales lie a sector apart within a row, and writing them as each row arrives takes
// as long as writing the rows. So they arrive row-major, and this kernel turns them. A warp takes
// 16 scales of 32 rows at a time, a row to a lane.

#include "device/ptx/grid.cuh"
#include "device/view.cuh"
#include "device/warp.cuh"
#include "moe/kernels/params.h"

namespace sparsetile::moe {

inline constexpr int kTurnedVectors = 4;
inline constexpr int kTurnedScales = 4 * kTurnedVectors;

ST_DEVICE void turn_row(const TurnParams& params, u32 row, int first) {
  const auto* const from =
      reinterpret_cast<const device::Words4*>(params.arrived + i64{row} * params.row_words + first);
  device::Words4 vectors[kTurnedVectors];
  ST_UNROLL
  for (int i = 0; i < kTurnedVectors; ++i) {
    if (first + 4 * i < params.count) vectors[i] = from[i];
  }
  u32* const to = params.scales.address(row, first);
  ST_UNROLL
  for (int i = 0; i < kTurnedScales; ++i) {
    if (first + i < params.count)
      to[i * params.scales.view.strides[2]] = vectors[i / 4].word[i % 4];
  }
}

ST_DEVICE void turn_scales(const TurnParams& params) {
  using device::kWarpThreads;
  const int lane = device::lane_index();
  const u32 parts = ceil_div(params.count, kTurnedScales);
  const u32 workers = ptx::block_count() * kStepWarps;
  // Counted from the first task of the experts in hand, which are 32 at a time.
  u32 task = device::warp_index() * ptx::block_count() + ptx::block_index();
  ptx::wait_for_previous_kernel();
  ST_NO_UNROLL
  for (int expert = lane; expert - lane < params.experts; expert += kWarpThreads) {
    u32 start = 0;
    u32 end = 0;
    if (expert < params.experts) {
      start = *device::address_of<u32>(params.starts, expert);
      end = *device::address_of<u32>(params.ends, expert);
    }
    if (end > params.capacity || start > end) start = end = 0;
    const u32 tasks = ceil_div<u32>(end - start, kWarpThreads) * parts;
    const u32 tasks_so_far = device::warp_inclusive_sum(tasks);
    const u32 all_tasks = ptx::shuffle(tasks_so_far, kWarpThreads - 1);
    ST_NO_UNROLL
    for (; task < all_tasks; task += workers) {
      const int owner = ptx::lowest_bit(ptx::ballot(task < tasks_so_far));
      const u32 own_task = task - ptx::shuffle(tasks_so_far - tasks, owner);
      const u32 row = ptx::shuffle(start, owner) + own_task / parts * kWarpThreads + lane;
      const auto first = static_cast<int>(own_task % parts) * kTurnedScales;
      if (row < ptx::shuffle(end, owner)) turn_row(params, row, first);
    }
    task -= all_tasks;
  }
}

}  // namespace sparsetile::moe
