#pragma once

// Words through which a running kernel talks with other kernels, other cards and the host.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Later accesses see what the word's writer did before its `fence_system`.
ST_DEVICE u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Each reaches memory whole, and orders nothing.
ST_DEVICE u64 load_signal(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

ST_DEVICE void store_signal(u64* address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// Orders this thread's accesses, and those that it has seen, for every card and the host.
ST_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

/// Adds 1 and returns the old count. A block of this card that reads the new count, and fences,
/// sees what this thread did and saw before.
ST_DEVICE u32 count_release(u32* address) {
  u32 old;
  asm volatile("atom.release.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(old)
               : "l"(address)
               : "memory");
  return old;
}

/// Stores `value` if the word holds `expected`, and returns what it held.
ST_DEVICE u32 compare_and_swap(u32* address, u32 expected, u32 value) {
  return atomicCAS(address, expected, value);
}

/// A clock that runs on while the kernel is switched out. It may tick only every microsecond.
ST_DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// As count_release, and this thread then sees what the earlier counters did and saw.
ST_DEVICE u32 count_and_acquire(u32* address) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(old)
               : "l"(address)
               : "memory");
  return old;
}

}  // namespace sparsetile::ptx
