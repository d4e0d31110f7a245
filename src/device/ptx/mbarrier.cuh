#pragma once

// Barriers in shared memory, named by their shared address. A phase ends when all its arrivals
// and expected bytes have come.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

ST_DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// One arrival for the whole warp, after every lane's earlier accesses. A branch on the lane would
/// make ptxas take the surrounding loop as divergent, and give up its uniform registers.
ST_DEVICE void mbarrier_arrive_as_warp(u32 barrier) {
  sync_warp();
  if constexpr (device::kHasSm90Instructions) {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; "
        "}" ::"r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; .reg .u32 lane; mov.u32 lane, %%laneid; setp.eq.u32 p, lane, 0;"
        " @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier)
        : "memory");
  }
}

/// Makes the current phase wait for `bytes` more of tensor copies. It is no arrival.
template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void mbarrier_expect_bytes(u32 barrier, u32 bytes) {
  static_assert(kAvailable);
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Whether mbarrier_wait would return at once. If so, it stands for one.
ST_DEVICE bool mbarrier_test(u32 barrier, u32 parity) {
  u32 ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      " selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended != 0;
}

/// Waits until the current phase's parity differs from `parity`. The first phase has parity 0.
ST_DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  if constexpr (device::kHasSm90Instructions) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 0x989680;"
        " @!p bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  } else {
    // Polls take shared memory's time from the warps that are waited for, so the naps grow. One
    // of under 32 ns would be none.
    asm volatile(
        "{ .reg .pred p; .reg .u32 nap; mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1;"
        " @p bra done; mov.u32 nap, 32;"
        " again: nanosleep.u32 nap; add.u32 nap, nap, nap; min.u32 nap, nap, 256;"
        " mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; done: }" ::"r"(
            barrier),
        "r"(parity)
        : "memory");
  }
}

/// Orders this thread's accesses to shared memory before later wgmma and tensor copies.
ST_DEVICE void fence_async_proxy() {
  if constexpr (device::kHasSm90Instructions) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
}

}  // namespace sparsetile::ptx
