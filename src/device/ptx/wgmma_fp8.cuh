#pragma once

// Warpgroup matrix multiplication of e4m3 numbers: d[64, N] = a[64, 32] * b[32, N] (+ d), for N of
// 72, 128 and 136.
// Both operands lie in shared memory, K-major. The card keeps about 14 bits of each sum.

#include "device/ptx/wgmma.cuh"

namespace sparsetile::ptx {

// clang-format off
template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_e4m3(float (&d)[36], u64 a, u64 b, bool accumulate) {
  static_assert(kAvailable);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %36, 0; "
               "wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 {" ST_NAMES32
               ",%32,%33,%34,%35}, %37, %38, p, 1, 1; }"
               : ST_D32(0), ST_D4(32) : "r"(static_cast<u32>(accumulate)), "l"(a), "l"(b));
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_e4m3(float (&d)[64], u64 a, u64 b, bool accumulate) {
  static_assert(kAvailable);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %64, 0; "
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" ST_NAMES64 "}, "
               "%65, %66, p, 1, 1; }"
               : ST_D64(0) : "r"(static_cast<u32>(accumulate)), "l"(a), "l"(b));
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_e4m3(float (&d)[68], u64 a, u64 b, bool accumulate) {
  static_assert(kAvailable);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %68, 0; "
               "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" ST_NAMES64
               ",%64,%65,%66,%67}, %69, %70, p, 1, 1; }"
               : ST_D64(0), ST_D4(64) : "r"(static_cast<u32>(accumulate)), "l"(a), "l"(b));
}
// clang-format on

}  // namespace sparsetile::ptx
