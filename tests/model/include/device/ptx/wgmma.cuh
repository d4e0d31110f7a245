#pragma once

#include "device/ptx/matrix.cuh"

namespace sparsetile::ptx {

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_commit() {
  static_assert(kAvailable);
  model::wgmma_commit();
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_fence() {
  static_assert(kAvailable);
  sync_warp();
}

template <int kPending, bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_wait() {
  static_assert(kAvailable);
  model::wgmma_wait(kPending);
}

/// The host compiler already knows that a call into the model may change the accumulators.
template <class T, int kCount>
ST_DEVICE void pin(T (&/*registers*/)[kCount]) {}

template <device::Half kType, Major kMajorA, Major kMajorB, int kCount,
          bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kAvailable);
  model::wgmma(
      {kType, 2 * kCount, {a, kMajorA == Major::kK}, {b, kMajorB == Major::kK}, accumulate}, d,
      nullptr);
}

template <device::Half kType, Major kMajorB, int kCount, bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(kAvailable);
  model::wgmma({kType, 2 * kCount, {}, {b, kMajorB == Major::kK}, accumulate}, d, a);
}

}  // namespace sparsetile::ptx
