// Exact conversions of contiguous e4m3 rows.

#if defined(SPARSETILE_CPU_SIMD_E4M3_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_E4M3_INL_H
#undef SPARSETILE_CPU_SIMD_E4M3_INL_H
#else
#define SPARSETILE_CPU_SIMD_E4M3_INL_H
#endif

#include <array>

#include "core/fp8.h"
#include "cpu/simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

constexpr auto kE4m3AsBFloat16 = [] {
  std::array<std::uint16_t, 256> table{};
  for (int bits = 0; bits < 256; ++bits) table[bits] = float_to_bfloat16(e4m3_to_float(bits));
  return table;
}();

inline void widen_e4m3(const std::uint8_t* from, std::int64_t count, float* to) {
  std::int64_t i = 0;
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  // With one more exponent bit, an e4m3 number reads as a float16 that is 256 times smaller.
  constexpr hn::ScalableTag<std::int16_t> kShorts;
  constexpr hn::Rebind<std::int8_t, decltype(kShorts)> kBytes;
  constexpr hn::Half<decltype(kShorts)> kHalf;
  const auto magnitude = hn::Set(kShorts, 0x3F80);
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const auto bytes = hn::LoadU(kBytes, reinterpret_cast<const std::int8_t*>(from + i));
    const auto bits = hn::ShiftLeft<7>(hn::PromoteTo(kShorts, bytes));
    const auto nan = hn::VecFromMask(kShorts, hn::Eq(hn::And(bits, magnitude), magnitude));
    const auto halves = hn::Or(hn::AndNot(hn::Set(kShorts, 0x4000), bits), nan);
    const Floats low = hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, hn::LowerHalf(halves)));
    const Floats high =
        hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, hn::UpperHalf(kHalf, halves)));
    hn::StoreU(hn::Mul(low, hn::Set(kFloats, 256)), kFloats, to + i);
    hn::StoreU(hn::Mul(high, hn::Set(kFloats, 256)), kFloats, to + i + kLanes);
  }
#endif
  for (; i < count; ++i) to[i] = bfloat16_to_float(kE4m3AsBFloat16[from[i]]);
}

#if HWY_TARGET == HWY_AVX3

inline void e4m3_to_bfloat16(const std::uint8_t* from, std::int64_t count, void* to) {
  constexpr int kNumbers = 2 * kLanes;
  __m512i table[4];  // of the magnitudes
  SPARSETILE_UNROLL
  for (int i = 0; i < 4; ++i) table[i] = _mm512_loadu_si512(&kE4m3AsBFloat16[i * kNumbers]);
  for (std::int64_t i = 0; i < count; i += kNumbers) {
    const __mmask32 lanes = count - i < kNumbers ? (1U << (count - i)) - 1 : ~0U;
    const __m512i bits = _mm512_cvtepi8_epi16(_mm256_maskz_loadu_epi8(lanes, from + i));
    const __m512i magnitude =
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(bits, _mm512_set1_epi16(0x40)),
                                _mm512_permutex2var_epi16(table[0], bits, table[1]),
                                _mm512_permutex2var_epi16(table[2], bits, table[3]));
    const __m512i sign = _mm512_andnot_si512(_mm512_set1_epi16(0x7FFF), bits);
    _mm512_mask_storeu_epi16(static_cast<std::uint16_t*>(to) + i, lanes,
                             _mm512_or_si512(magnitude, sign));
  }
}

#endif

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
