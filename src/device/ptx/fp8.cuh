#pragma once

// Conversions of e4m3 numbers, two at a time. The low half is the lower address. They need sm_89.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Gives two float16, exactly.
ST_DEVICE u32 widen_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

/// Rounds both to nearest even, anything larger to 448, and any NaN to 0x7F.
ST_DEVICE u16 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace sparsetile::ptx
