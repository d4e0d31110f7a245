#pragma once

// Shared by host and kernels.

namespace sparsetile::device {

/// The biased exponent of an FP8 scale, `2 ** ceil(log2(max(amax / 448, 1e-4)))`, from the
/// largest of a group's float32 magnitudes taken as bits. Infinity and NaN give `2 ** 120`, with
/// which they are read back as what they were.
constexpr unsigned scale_exponent(unsigned amax_bits) {
  constexpr unsigned kLeast = 0x3D600000;  // 448 * 2 ** -13
  constexpr unsigned kInfinity = 0x7F800000;
  const unsigned bits =
      amax_bits < kLeast ? kLeast : (amax_bits > kInfinity ? kInfinity : amax_bits);
  // 448 is 1.75 * 2 ** 8, and the sum carries when the significand is above 1.75.
  return ((bits + 0x1FFFFF) >> 23) - 8;
}

}  // namespace sparsetile::device
