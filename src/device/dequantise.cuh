#pragma once

// e4m3 numbers times a scale, rounded to bfloat16: the values that reading a cache gives.

#include "device/ptx/fp8.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/pairs.cuh"

namespace sparsetile::device {

ST_DEVICE float ue8m0_to_float(u8 bits) {
  return ptx::bits_to_float(bits == 0 ? 1U << 22 : u32{bits} << 23);
}

/// A scale that bfloat16 holds and that lies below 256, as powers of two from a writer do. It takes
/// four full-rate instructions a pair, and no conversion.
class SimpleScale {
 public:
  ST_DEVICE static bool fits(float scale) {
    return (ptx::float_to_bits(scale) & 0xFFFF) == 0 && ptx::abs(scale) < 256;
  }

  SimpleScale() = default;
  ST_DEVICE explicit SimpleScale(float scale) {
    const u32 bits = ptx::float_to_bits(scale * 0x1p120F);
    pair_ = bits | bits >> 16;
  }

  /// Moved into a bfloat16's low exponent bits, an e4m3 number is 2^-120 times its value.
  template <int kFirst>
  ST_DEVICE u32 times(u32 word) const {
    return ptx::multiply_bfloat16_pairs((ptx::extend_bytes<kFirst>(word) << 4) & 0x87F087F0, pair_);
  }

 private:
  u32 pair_ = 0;
};

class AnyScale {
 public:
  AnyScale() = default;
  ST_DEVICE explicit AnyScale(float scale) : scale_(scale) {}

  template <int kFirst>
  ST_DEVICE u32 times(u32 word) const {
    const u32 pair = ptx::widen_e4m3(static_cast<u16>(word >> (8 * kFirst)));
    return ptx::pack<Half::kBFloat16>(ptx::widen<Half::kFloat16>(static_cast<u16>(pair)) * scale_,
                                      ptx::widen<Half::kFloat16>(pair >> 16) * scale_);
  }

 private:
  float scale_ = 0;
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
ST_DEVICE Words4 dequantise(u32 first_four, u32 last_four, const Scale& scale) {
  return from_bfloat16<kType>(
      {{scale.template times<0>(first_four), scale.template times<2>(first_four),
        scale.template times<0>(last_four), scale.template times<2>(last_four)}});
}

}  // namespace sparsetile::device
