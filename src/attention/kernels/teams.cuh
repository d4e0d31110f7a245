#pragma once

// The threads that work a schedule out together. They are the first of their block, and all of them
// call each function.
//
//   meet()                            waits for the team
//   sum(value, scratch)               as device::block_sum
//   running_maximum(value, scratch)   of this thread and those below it; the team meets next

#include "attention/kernels/params.h"
#include "device/warp.cuh"
#include "mask/kernels/range.h"

namespace sparsetile::attn {

inline constexpr int kScheduleWarps = kScheduleThreads / device::kWarpThreads;

ST_DEVICE int running_maximum_in_warp(int value) {
  ST_UNROLL
  for (int distance = 1; distance < device::kWarpThreads; distance *= 2) {
    value = mask::most(value, ptx::shuffle(value, mask::most(device::lane_index() - distance, 0)));
  }
  return value;
}

/// A whole block of the scheduler.
struct SchedulerTeam {
  static constexpr int kThreads = kScheduleThreads;
  using Scratch = u32[kScheduleWarps];

  ST_DEVICE static void meet() { ptx::sync_block(); }

  ST_DEVICE static device::BlockSum sum(u32 value, Scratch& scratch) {
    return device::block_sum(value, scratch);
  }

  ST_DEVICE static int running_maximum(int value, Scratch& scratch) {
    const int lane = device::lane_index();
    const int warp = device::warp_index();
    value = running_maximum_in_warp(value);
    if (lane == device::kWarpThreads - 1) scratch[warp] = value;
    meet();
    const int below = running_maximum_in_warp(lane < warp ? static_cast<int>(scratch[lane]) : 0);
    return mask::most(value, ptx::shuffle(below, device::kWarpThreads - 1));
  }
};

/// The first warpgroup of the attention kernel. It shuffles no value to all lanes: with a few more
/// of those, ptxas 13.0 takes uniform registers from the loops of every role.
struct ProducerTeam {
  static constexpr int kThreads = device::kGroupThreads;
  using Scratch = u32[device::kGroupWarps];

  ST_DEVICE static void meet() { ptx::sync_threads(1, kThreads); }

  ST_DEVICE static device::BlockSum sum(u32 value, Scratch& scratch) {
    const u32 in_warp = device::warp_inclusive_sum(value);
    post(in_warp, scratch);
    device::BlockSum sum{in_warp - value, 0};
    ST_UNROLL
    for (int warp = 0; warp < device::kGroupWarps; ++warp) {
      if (warp < device::warp_in_group()) sum.before += scratch[warp];
      sum.total += scratch[warp];
    }
    meet();
    return sum;
  }

  ST_DEVICE static int running_maximum(int value, Scratch& scratch) {
    value = running_maximum_in_warp(value);
    post(value, scratch);
    ST_UNROLL
    for (int warp = 0; warp < device::kGroupWarps; ++warp) {
      if (warp < device::warp_in_group()) value = mask::most<int>(value, scratch[warp]);
    }
    return value;
  }

 private:
  /// Shows the team each warp's last value.
  ST_DEVICE static void post(u32 value, Scratch& scratch) {
    if (device::lane_index() == device::kWarpThreads - 1) scratch[device::warp_in_group()] = value;
    ptx::sync_warp();
    meet();
  }
};

}  // namespace sparsetile::attn
