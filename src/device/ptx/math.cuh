#pragma once

// Scalar arithmetic and conversions.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE float bits_to_float(u32 bits) { return __uint_as_float(bits); }
ST_DEVICE u32 float_to_bits(float value) { return __float_as_uint(value); }
ST_DEVICE int count_bits(u32 bits) { return __popc(bits); }
/// The position of the lowest set bit; `bits` is not zero.
ST_DEVICE int lowest_bit(u32 bits) { return __ffs(static_cast<int>(bits)) - 1; }

/// The larger of the two, or the one that is not NaN.
ST_DEVICE float max(float a, float b) { return fmaxf(a, b); }
ST_DEVICE float abs(float x) { return fabsf(x); }
ST_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }

/// Within 2 ulp; results below the normal range are zero.
ST_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ST_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 2^-11 of the result.
ST_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 1 ulp.
ST_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Rounds both to nearest even. `low` goes to the low half, which is the lower address.
template <device::Half kType>
ST_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kType == device::Half::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <device::Half kType>
ST_DEVICE float widen(u16 bits) {
  if constexpr (kType == device::Half::kBFloat16) {
    return bits_to_float(static_cast<u32>(bits) << 16);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
}

}  // namespace sparsetile::ptx
