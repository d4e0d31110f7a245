#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::model {

/// Of the codes 0 to 126, which ascend.
inline float e4m3_magnitude(int code) {
  const int exponent = code >> 3;
  const int steps = exponent == 0 ? code : (8 + code % 8) << (exponent - 1);
  return static_cast<float>(steps) * 0x1p-9F;
}

inline u32 e4m3_as_float16(int code) {
  if ((code & 0x7F) == 0x7F) return 0x7FFF;
  return narrow(device::Half::kFloat16, e4m3_magnitude(code & 0x7F)) | (code & 0x80) << 8;
}

inline int nearest_e4m3(float value) {
  if (__builtin_isnan(value)) return 0x7F;
  const float magnitude = __builtin_fabsf(value);
  int code = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (code + step < 126 && e4m3_magnitude(code + step) <= magnitude) code += step;
  }
  const float middle = (e4m3_magnitude(code) + e4m3_magnitude(code + 1)) / 2;
  if (magnitude > middle || (magnitude == middle && code % 2 == 1)) ++code;
  return code | (__builtin_signbit(value) ? 0x80 : 0);
}

}  // namespace sparsetile::model

namespace sparsetile::ptx {

ST_DEVICE u32 widen_e4m3(u16 pair) {
  return model::e4m3_as_float16(pair & 0xFF) | model::e4m3_as_float16(pair >> 8) << 16;
}

ST_DEVICE u16 pack_e4m3(float low, float high) {
  return static_cast<u16>(model::nearest_e4m3(low) | model::nearest_e4m3(high) << 8);
}

}  // namespace sparsetile::ptx
