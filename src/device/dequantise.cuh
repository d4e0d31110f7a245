#pragma once

// e4m3 numbers times a scale, rounded to bfloat16: the values that reading a cache gives.

#include "device/ptx/fp8.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/pairs.cuh"

namespace sparsetile::device {

ST_DEVICE float ue8m0_to_float(u8 bits) {
  // The first code is a subnormal and the last a NaN, and both have this bit.
  return ptx::bits_to_float(u32{bits} << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
}

// A kind of scale has `prepare`, which makes a factor of it, and `times`, which multiplies bytes
// `kFirst` and the next of a word by that factor.

/// A scale that bfloat16 holds and that lies below 256, as powers of two from a writer do. It takes
/// four instructions a pair, none of them a conversion.
struct SimpleScale {
  ST_DEVICE static bool fits(float scale) {
    return (ptx::float_to_bits(scale) & 0xFFFF) == 0 && ptx::abs(scale) < 256;
  }

  ST_DEVICE static u32 prepare(float scale) {
    const u32 bits = ptx::float_to_bits(scale * 0x1p120F);
    return bits | bits >> 16;
  }

  /// Moved into a bfloat16's low exponent bits, an e4m3 number is 2^-120 times its value.
  template <int kFirst>
  ST_DEVICE static u32 times(u32 word, u32 factor) {
    return ptx::multiply_bfloat16_pairs((ptx::extend_bytes<kFirst>(word) << 4) & 0x87F087F0,
                                        factor);
  }
};

struct AnyScale {
  ST_DEVICE static u32 prepare(float scale) { return ptx::float_to_bits(scale); }

  template <int kFirst>
  ST_DEVICE static u32 times(u32 word, u32 factor) {
    const u32 pair = ptx::widen_e4m3(static_cast<u16>(word >> (8 * kFirst)));
    const float scale = ptx::bits_to_float(factor);
    return ptx::pack<Half::kBFloat16>(ptx::widen<Half::kFloat16>(static_cast<u16>(pair)) * scale,
                                      ptx::widen<Half::kFloat16>(pair >> 16) * scale);
  }
};

template <Half kType>
ST_DEVICE Words4 from_bfloat16(Words4 numbers) {
  if constexpr (kType != Half::kBFloat16) {
    ST_UNROLL
    for (u32& pair : numbers.word) {
      pair =
          ptx::pack<kType>(ptx::bits_to_float(pair << 16), ptx::bits_to_float(pair & 0xFFFF0000));
    }
  }
  return numbers;
}

/// Eight numbers, in kType.
template <Half kType, class Scale>
ST_DEVICE Words4 dequantise(u32 first_four, u32 last_four, u32 factor) {
  return from_bfloat16<kType>(
      {{Scale::template times<0>(first_four, factor), Scale::template times<2>(first_four, factor),
        Scale::template times<0>(last_four, factor), Scale::template times<2>(last_four, factor)}});
}

}  // namespace sparsetile::device
