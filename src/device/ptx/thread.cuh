#pragma once

// Threads, warps and blocks. Grids and blocks have one dimension, and warp-wide calls need all
// 32 lanes.

#include "device/card.cuh"
#include "device/types.h"

#define ST_DEVICE __device__ __forceinline__
#define ST_UNROLL _Pragma("unroll")
#define ST_NO_UNROLL _Pragma("unroll 1")
#define ST_KERNEL(name, Params, threads, resident_blocks)                \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks) \
      name(const __grid_constant__ Params params)

namespace sparsetile::ptx {

ST_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
ST_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
ST_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

/// The block's dynamic shared memory, on a 1,024-byte boundary.
ST_DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

/// The 32-bit address that the shared-memory instructions take.
ST_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

ST_DEVICE void sync_warp() { __syncwarp(); }
ST_DEVICE void sync_block() { __syncthreads(); }

/// Waits until `threads` threads, in whole warps, have reached barrier `id` (1 to 15).
ST_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts the warp at such a barrier, after its earlier accesses, and does not wait.
ST_DEVICE void arrive_at(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// As sync_threads, and tells whether any of the threads passed true.
ST_DEVICE bool sync_threads_any(int id, int threads, bool vote) {
  u32 result;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(result)
      : "r"(id), "r"(threads), "r"(static_cast<u32>(vote))
      : "memory");
  return result != 0;
}

/// T is a 32-bit type.
template <class T>
ST_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0U, value, source_lane);
}

template <class T>
ST_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}

ST_DEVICE u32 ballot(bool vote) { return __ballot_sync(~0U, vote); }

/// Gives registers back to the block's pool. The whole warpgroup calls it.
template <int kRegisters, bool kAvailable = device::kIsHopper>
ST_DEVICE void shrink_registers() {
  static_assert(kAvailable);
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Waits for registers from the block's pool. The whole warpgroup calls it.
template <int kRegisters, bool kAvailable = device::kIsHopper>
ST_DEVICE void grow_registers() {
  static_assert(kAvailable);
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Atomics on global or shared memory. They return the old value.
ST_DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
ST_DEVICE u32 atomic_or(u32* address, u32 value) { return atomicOr(address, value); }

}  // namespace sparsetile::ptx
