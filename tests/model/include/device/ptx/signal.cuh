#pragma once

// The model runs one kernel at a time, so a wait for a later one lasts until its deadline.

#include "device/ptx/thread.cuh"

namespace sparsetile::model {
[[gnu::visibility("default")]] u64 nanoseconds();
}

namespace sparsetile::ptx {

using model::nanoseconds;

ST_DEVICE u64 load_signal(const u64* address) { return __atomic_load_n(address, __ATOMIC_SEQ_CST); }

ST_DEVICE u64 load_acquire(const u64* address) {
  model::yield();
  return load_signal(address);
}

ST_DEVICE void store_signal(u64* address, u64 value) {
  __atomic_store_n(address, value, __ATOMIC_SEQ_CST);
}

ST_DEVICE void fence_system() {}

ST_DEVICE u32 count_release(u32* address) { return atomic_add(address, 1); }

ST_DEVICE u32 compare_and_swap(u32* address, u32 expected, u32 value) {
  const u32 old = *address;
  if (old == expected) *address = value;
  model::yield();
  return old;
}

ST_DEVICE u32 count_and_acquire(u32* address) { return atomic_add(address, 1); }

}  // namespace sparsetile::ptx
