#pragma once

// Conversions of e4m3 numbers, two at a time. The low half is the lower address.
// Cards without the instructions get the same bits.

#include "device/ptx/math.cuh"

namespace sparsetile::ptx {

/// Gives two float16, exactly.
ST_DEVICE u32 widen_e4m3(u16 pair) {
  u32 halves;
  if constexpr (device::kHasFp8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    // Moved into a float16's low exponent bits, an e4m3 number is 2^-8 times its value. Only the
    // NaN carries into the top exponent bit, and so stays one.
    const u32 bytes = __byte_perm(pair, 0, 0x1404);
    const u32 magnitudes = bytes >> 1 & 0x3F803F80;
    const u32 small = (bytes & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(0x5C005C00));
  }
  return halves;
}

/// One number of pack_e4m3, in integer arithmetic.
ST_DEVICE u32 round_to_e4m3(float value) {
  const float magnitude = fminf(abs(value), 448);
  const u32 bits = float_to_bits(magnitude);
  const u32 normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  // The last place of 2^14 is the subnormals' step.
  const u32 subnormal = float_to_bits(__fadd_rn(magnitude, 0x1p14F)) & 0xF;
  const u32 sign = float_to_bits(value) >> 24 & 0x80;
  return value != value ? 0x7F : sign | (magnitude < 0x1p-6F ? subnormal : normal);
}

/// Rounds both to nearest even, anything larger to 448, and any NaN to 0x7F.
ST_DEVICE u16 pack_e4m3(float low, float high) {
  u16 pair;
  if constexpr (device::kHasFp8) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    pair = static_cast<u16>(round_to_e4m3(low) | round_to_e4m3(high) << 8);
  }
  return pair;
}

}  // namespace sparsetile::ptx
