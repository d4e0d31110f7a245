#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

enum class Major : u8 { kK, kMN };

using model::wgmma_commit;

ST_DEVICE void wgmma_fence() { sync_warp(); }

template <int kPending>
ST_DEVICE void wgmma_wait() {
  model::wgmma_wait(kPending);
}

/// The host compiler already knows that a call into the model may change the accumulators.
template <class T, int kCount>
ST_DEVICE void pin(T (&/*registers*/)[kCount]) {}

template <device::Half kType, Major kMajorA, Major kMajorB, int kCount>
ST_DEVICE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  model::wgmma(
      {kType, 2 * kCount, {a, kMajorA == Major::kK}, {b, kMajorB == Major::kK}, accumulate}, d,
      nullptr);
}

template <device::Half kType, Major kMajorB, int kCount>
ST_DEVICE void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  model::wgmma({kType, 2 * kCount, {}, {b, kMajorB == Major::kK}, accumulate}, d, a);
}

}  // namespace sparsetile::ptx
