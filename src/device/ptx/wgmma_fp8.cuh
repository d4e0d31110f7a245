#pragma once

// Warpgroup matrix multiplication of e4m3 numbers: d[64, 128] = a[64, 32] * b[32, 128] (+ d).
// Both operands lie in shared memory, K-major. The card keeps about 14 bits of each sum.

#include "device/ptx/wgmma.cuh"

namespace sparsetile::ptx {

// clang-format off
ST_DEVICE void wgmma_e4m3(float (&d)[64], u64 a, u64 b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %64, 0; "
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" ST_NAMES64 "}, "
               "%65, %66, p, 1, 1; }"
               : ST_D64(0) : "r"(static_cast<u32>(accumulate)), "l"(a), "l"(b));
}
// clang-format on

}  // namespace sparsetile::ptx
