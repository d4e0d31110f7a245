#pragma once

// A thread's place in its warp and warpgroup, and sums over warps and blocks.

#include "device/ptx/thread.cuh"

namespace sparsetile::device {

inline constexpr int kWarpThreads = 32;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpThreads;

ST_DEVICE int lane_index() { return ptx::thread_index() & (kWarpThreads - 1); }
ST_DEVICE int thread_in_group() { return ptx::thread_index() & (kGroupThreads - 1); }
ST_DEVICE int warp_in_group() { return thread_in_group() / kWarpThreads; }

/// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
template <class T>
ST_DEVICE T uniform(T value) {
  return ptx::shuffle(value, 0);
}

/// Hides how a value was made, so that the compiler neither makes it again nor moves it ahead.
ST_DEVICE u32 opaque(u32 value) { return ptx::shuffle(value, lane_index()); }

ST_DEVICE int warp_index() { return uniform(ptx::thread_index() / kWarpThreads); }

/// The sum over this lane and the lanes below it.
ST_DEVICE u32 warp_inclusive_sum(u32 value) {
  ST_UNROLL
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const u32 below = ptx::shuffle(value, (lane_index() - distance) & (kWarpThreads - 1));
    if (lane_index() >= distance) value += below;
  }
  return value;
}

struct BlockSum {
  u32 before;  // over the threads below this one
  u32 total;
};

/// Every thread of the block calls it. `scratch` is shared memory, free again on return.
template <int kWarps>
ST_DEVICE BlockSum block_sum(u32 value, u32 (&scratch)[kWarps]) {
  const int warp = warp_index();
  const u32 in_warp = warp_inclusive_sum(value);
  if (lane_index() == kWarpThreads - 1) scratch[warp] = in_warp;
  ptx::sync_block();
  const u32 warps = warp_inclusive_sum(lane_index() < kWarps ? scratch[lane_index()] : 0);
  const u32 before = ptx::shuffle(warps, warp) - scratch[warp] + in_warp - value;
  ptx::sync_block();
  return {before, ptx::shuffle(warps, kWarps - 1)};
}

}  // namespace sparsetile::device
