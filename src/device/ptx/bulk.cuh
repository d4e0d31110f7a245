#pragma once

// Copies of a run of bytes between global and shared memory, by the copy engine (sm_90).
// Addresses and sizes are multiples of 16. A whole warp calls each with the same arguments, and one
// lane acts, after every lane's earlier accesses.

#include "device/ptx/copy.cuh"

namespace sparsetile::ptx {

/// Counts as one arrival on the mbarrier, whose phase also waits for the bytes.
template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void bulk_load(u32 target, const void* source, u32 bytes, u32 barrier,
                         u64 policy = kEvictNormal) {
  static_assert(kAvailable);
  sync_warp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff;"
      " @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      " @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4; }" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

/// Lanes that wrote the source call `fence_async_proxy` first.
template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void bulk_store(void* target, u32 source, u32 bytes) {
  static_assert(kAvailable);
  sync_warp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff;"
      " @p cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      " cp.async.bulk.commit_group; }" ::"l"(target),
      "r"(source), "r"(bytes)
      : "memory");
}

/// Waits until the warp's bulk stores have read their shared memory.
template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void wait_for_bulk_reads() {
  static_assert(kAvailable);
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  sync_warp();
}

/// Waits until the warp's bulk stores have written their targets.
template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void wait_for_bulk_stores() {
  static_assert(kAvailable);
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  sync_warp();
}

/// Orders this thread's plain accesses to global memory with bulk copies, both ways.
template <bool kAvailable = device::kHasSm90Instructions>
ST_DEVICE void fence_async_proxy_global() {
  static_assert(kAvailable);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace sparsetile::ptx
