#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/fp8.h"
#include "device/fp8_scale.h"

namespace sparsetile {

/// Stores numbers that share a scale as e4m3, and gives the scale's biased exponent.
inline std::uint32_t quantise_group(const float* values, int count, std::byte* codes) {
  std::int32_t amax_bits = 0;
  for (int i = 0; i < count; ++i) {
    amax_bits = std::max(amax_bits, std::bit_cast<std::int32_t>(values[i]) & 0x7FFFFFFF);
  }
  const std::uint32_t exponent = device::scale_exponent(amax_bits);
  const auto inverse = std::bit_cast<float>((254 - exponent) << 23);
  for (int i = 0; i < count; ++i) codes[i] = std::byte{float_to_e4m3(values[i] * inverse)};
  return exponent;
}

}  // namespace sparsetile
