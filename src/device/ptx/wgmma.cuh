#pragma once

// Warpgroup matrix multiplication: d[64, N] = a[64, 16] * b[16, N] (+ d), in float32.
// An operand in shared memory is named by the hardware's 64-bit matrix descriptor.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Which dimension of an operand is contiguous in shared memory: the summed one, or the other.
enum class Major { kK, kMN };

/// Comes before the first wgmma, and between other uses of its registers and a wgmma.
ST_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ST_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` of this warp's committed groups are unfinished.
template <int kPending>
ST_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of the registers across this point.
template <int kCount>
ST_DEVICE void pin(float (&registers)[kCount]) {
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// The instruction lists each accumulator register. The other operands come first, as read-write
// operands, so that the list starts at %7 whatever its length.
// clang-format off
#define ST_D4 "%7,%8,%9,%10"
#define ST_D8 ST_D4 ",%11,%12,%13,%14"
#define ST_D12 ST_D8 ",%15,%16,%17,%18"
#define ST_D16 ST_D12 ",%19,%20,%21,%22"
// clang-format on

/// N is 2 * kCount: 8, 16, 24, 32, 64, 128 or 192.
template <device::Half kType, Major kMajorA, Major kMajorB, int kCount>
ST_DEVICE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate);

/// As above, with `a` in registers, laid out as load_matrices gives a warp's 16 x 16 rows.
template <device::Half kType, Major kMajorB, int kCount>
ST_DEVICE void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate);

}  // namespace sparsetile::ptx
