#pragma once

// Scalar conversions of the 8-bit floating types, held as bits.

#include <bit>
#include <cstdint>

namespace sparsetile {

inline constexpr float kE4m3Max = 448;

constexpr float e4m3_to_float(std::uint8_t bits) {
  const std::uint32_t sign = (bits & 0x80U) << 24;
  const std::uint32_t magnitude = bits & 0x7FU;
  if (magnitude == 0x7FU) return std::bit_cast<float>(sign | 0x7FC00000U);
  if (magnitude < 8) {  // Subnormal: a count of 2^-9.
    const float value = static_cast<float>(magnitude) * 0x1p-9F;
    return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(value));
  }
  return std::bit_cast<float>(sign | ((magnitude << 20) + ((127U - 7U) << 23)));
}

/// As the GPU converts: to nearest even, anything larger to 448, and any NaN to 0x7F.
constexpr std::uint8_t float_to_e4m3(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  // Chooses by a mask, since loops with a branch in them do not vectorise.
  const auto if_below = [&](std::uint32_t bound, std::uint32_t below, std::uint32_t otherwise) {
    const auto mask =
        static_cast<std::uint32_t>(static_cast<std::int32_t>(magnitude - bound) >> 31);
    return (below & mask) | (otherwise & ~mask);
  };
  // Floats from 2^14 up lie 2^-9 apart, as the subnormals do, so the addition rounds.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xFU;
  const std::uint32_t normal =
      (magnitude - ((127U - 7U) << 23) + 0x7FFFFU + ((magnitude >> 20) & 1U)) >> 20;
  std::uint32_t code = if_below(std::bit_cast<std::uint32_t>(0x1p-6F), subnormal, normal);
  code = if_below(std::bit_cast<std::uint32_t>(kE4m3Max), code, 0x7EU);
  return static_cast<std::uint8_t>(if_below(0x7F800001U, ((bits >> 24) & 0x80U) | code, 0x7FU));
}

/// `2 ** (bits - 127)`; 255 is NaN.
constexpr float ue8m0_to_float(std::uint8_t bits) {
  if (bits == 0) return 0x1p-127F;
  return std::bit_cast<float>(bits == 0xFFU ? 0x7FC00000U : std::uint32_t{bits} << 23);
}

}  // namespace sparsetile
