#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

using model::mbarrier_arrive;
using model::mbarrier_init;
using model::mbarrier_test;
using model::mbarrier_wait;

template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void mbarrier_expect_bytes(u32 barrier, u32 bytes) {
  static_assert(kAvailable);
  model::mbarrier_expect_bytes(barrier, bytes);
}

/// The model's memory is sequentially consistent.
ST_DEVICE void fence_async_proxy() {}

ST_DEVICE void mbarrier_arrive_as_warp(u32 barrier) {
  sync_warp();
  if (thread_index() % 32 == 0) mbarrier_arrive(barrier);
}

}  // namespace sparsetile::ptx
