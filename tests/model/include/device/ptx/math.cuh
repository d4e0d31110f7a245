#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::model {

inline float flush_to_zero(float x) {
  return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0.0F, x) : x;
}

}  // namespace sparsetile::model

namespace sparsetile::ptx {

ST_DEVICE float bits_to_float(u32 bits) { return __builtin_bit_cast(float, bits); }
ST_DEVICE u32 float_to_bits(float value) { return __builtin_bit_cast(u32, value); }
ST_DEVICE int count_bits(u32 bits) { return __builtin_popcount(bits); }
ST_DEVICE int lowest_bit(u32 bits) { return __builtin_ffs(static_cast<int>(bits)) - 1; }

ST_DEVICE float max(float a, float b) { return a > b || __builtin_isnan(b) ? a : b; }
ST_DEVICE float abs(float x) { return __builtin_fabsf(x); }
ST_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

ST_DEVICE float exp2(float x) { return model::flush_to_zero(__builtin_exp2f(x)); }
ST_DEVICE float log2(float x) { return __builtin_log2f(model::flush_to_zero(x)); }
ST_DEVICE float tanh(float x) { return __builtin_tanhf(x); }
ST_DEVICE float reciprocal(float x) { return model::flush_to_zero(1.0F / model::flush_to_zero(x)); }

template <device::Half kType>
ST_DEVICE u32 pack(float low, float high) {
  return model::narrow(kType, low) | static_cast<u32>(model::narrow(kType, high)) << 16;
}

template <device::Half kType>
ST_DEVICE float widen(u16 bits) {
  return model::widen(kType, bits);
}

}  // namespace sparsetile::ptx
