#pragma once

// Scalar conversions of the 16-bit floating types, held as bits. All round to nearest even.

#include <bit>
#include <cstdint>

#include "sparsetile/tensor.h"

namespace sparsetile {

constexpr float bfloat16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

constexpr std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  // Rounding could carry a NaN's payload into infinity or the sign.
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<std::uint16_t>((bits >> 16) | 0x40U);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

constexpr float float16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude < 0x400U) {  // Subnormal: a count of 2^-24.
    const float value = static_cast<float>(magnitude) * 0x1p-24F;
    return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(value));
  }
  const std::uint32_t exponent_shift = magnitude >= 0x7C00U ? 255U - 31U : 127U - 15U;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

constexpr std::uint16_t float_to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  std::uint32_t rounded = 0;
  if (magnitude > 0x7F800000U) {
    rounded = 0x7E00U;
  } else if (magnitude >= std::bit_cast<std::uint32_t>(65520.0F)) {
    rounded = 0x7C00U;
  } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // Floats from 0.5 up lie 2^-24 apart, as the subnormals do, so the addition rounds.
    rounded = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
  } else {
    rounded = (magnitude - ((127U - 15U) << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | rounded);
}

/// Element `offset` of an array of any floating type.
inline float load_float(const void* data, DType dtype, std::int64_t offset) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[offset];
  return dtype == DType::kBFloat16 ? bfloat16_to_float(bits) : float16_to_float(bits);
}

inline void store_float(void* data, DType dtype, std::int64_t offset, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[offset] = value;
  } else {
    static_cast<std::uint16_t*>(data)[offset] =
        dtype == DType::kBFloat16 ? float_to_bfloat16(value) : float_to_float16(value);
  }
}

}  // namespace sparsetile
