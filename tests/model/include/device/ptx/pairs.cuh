#pragma once

#include "device/ptx/math.cuh"

namespace sparsetile::ptx {

template <int kFirst>
ST_DEVICE u32 extend_bytes(u32 word) {
  const auto extended = [&](int byte) -> u32 {
    return static_cast<u16>(static_cast<signed char>(word >> (8 * byte)));
  };
  return extended(kFirst) | extended(kFirst + 1) << 16;
}

ST_DEVICE u32 multiply_bfloat16_pairs(u32 a, u32 b) {
  return pack<device::Half::kBFloat16>(
      bits_to_float(a << 16) * bits_to_float(b << 16),
      bits_to_float(a & 0xFFFF0000) * bits_to_float(b & 0xFFFF0000));
}

ST_DEVICE u32 bfloat16_pairs_reach(u32 a, u32 b) {
  const auto reaches = [&](int shift) {
    return __builtin_bit_cast(float, a >> shift << 16) >=
           __builtin_bit_cast(float, b >> shift << 16);
  };
  return (reaches(0) ? 0xFFFFU : 0) | (reaches(16) ? 0xFFFF0000U : 0);
}

}  // namespace sparsetile::ptx
