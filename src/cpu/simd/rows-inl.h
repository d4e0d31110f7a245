// Conversions and sums of contiguous rows.

#if defined(SPARSETILE_CPU_SIMD_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_ROWS_INL_H
#undef SPARSETILE_CPU_SIMD_ROWS_INL_H
#else
#define SPARSETILE_CPU_SIMD_ROWS_INL_H
#endif

#include <bit>
#include <cstring>

#include "core/half.h"
#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

constexpr hn::Rebind<std::uint16_t, hn::ScalableTag<float>> kHalves;
constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kFloat16s;

// Highway's emulated float16 conversions neither round nor keep infinities.
constexpr bool kConvertsFloat16 = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2;

inline void widen(DType dtype, const void* from, std::int64_t count, float* to) {
  if (dtype == DType::kFloat32) {
    std::memcpy(to, from, count * sizeof(float));
    return;
  }
  const auto* bits = static_cast<const std::uint16_t*>(from);
  std::int64_t i = 0;
  if (dtype == DType::kBFloat16) {
    for (; i + kLanes <= count; i += kLanes) {
      const Words words = hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(kHalves, bits + i)));
      hn::StoreU(hn::BitCast(kFloats, words), kFloats, to + i);
    }
    for (; i < count; ++i) to[i] = bfloat16_to_float(bits[i]);
    return;
  }
  for (; kConvertsFloat16 && i + kLanes <= count; i += kLanes) {
    const auto halves = hn::BitCast(kFloat16s, hn::LoadU(kHalves, bits + i));
    hn::StoreU(hn::PromoteTo(kFloats, halves), kFloats, to + i);
  }
  for (; i < count; ++i) to[i] = float16_to_float(bits[i]);
}

// The compiler vectorises the plain loops here for the target.
inline void narrow(const float* from, float factor, std::int64_t count, DType dtype, void* to) {
  if (dtype == DType::kFloat32) {
    for (std::int64_t i = 0; i < count; ++i) static_cast<float*>(to)[i] = factor * from[i];
    return;
  }
  auto* bits = static_cast<std::uint16_t*>(to);
  std::int64_t i = 0;
  if (dtype == DType::kBFloat16) {
    for (; i < count; ++i) bits[i] = float_to_bfloat16(factor * from[i]);
    return;
  }
  for (; kConvertsFloat16 && i + kLanes <= count; i += kLanes) {
    const Floats scaled = hn::Mul(hn::Set(kFloats, factor), hn::LoadU(kFloats, from + i));
    hn::StoreU(hn::BitCast(kHalves, hn::DemoteTo(kFloat16s, scaled)), kHalves, bits + i);
  }
  for (; i < count; ++i) bits[i] = float_to_float16(factor * from[i]);
}

/// For a power of two whose products with e4m3 are all normal bfloat16, which need no rounding.
inline void shift_e4m3(const std::uint8_t* from, int biased_exponent, int count,
                       std::uint16_t* to) {
  constexpr hn::ScalableTag<std::int16_t> kShorts;
  constexpr hn::Rebind<std::uint8_t, hn::ScalableTag<std::int16_t>> kBytes;
  const auto all = [&](int value) { return hn::Set(kShorts, static_cast<std::int16_t>(value)); };
  const auto of_code_one = all((biased_exponent - 9) << 7);
  for (int i = 0; i < count; i += static_cast<int>(hn::Lanes(kShorts))) {
    const auto bits = hn::PromoteTo(kShorts, hn::LoadU(kBytes, from + i));
    const auto code = hn::And(bits, all(0x7F));
    // From code 1 the result's bits rise along four lines, which meet at codes 2, 4 and 8.
    const auto rise =
        hn::Min(hn::Min(hn::Sub(hn::ShiftLeft<7>(code), all(128)), hn::ShiftLeft<6>(code)),
                hn::Min(hn::Add(hn::ShiftLeft<5>(code), all(128)),
                        hn::Add(hn::ShiftLeft<4>(code), all(256))));
    const auto number = hn::IfThenZeroElse(hn::Eq(code, all(0)), hn::Add(of_code_one, rise));
    const auto magnitude = hn::IfThenElse(hn::Eq(code, all(0x7F)), all(0x7FFF), number);
    hn::StoreU(hn::OrAnd(magnitude, hn::ShiftLeft<8>(bits), all(0x8000)), kShorts,
               reinterpret_cast<std::int16_t*>(to + i));
  }
}

inline void dequantise(const std::uint8_t* from, float scale, int count, std::uint16_t* to) {
  const auto scale_bits = std::bit_cast<std::uint32_t>(scale);
  if (scale_bits << 9 == 0 && scale >= 0x1p-117F && scale <= 0x1p119F) {
    return shift_e4m3(from, static_cast<int>(scale_bits >> 23), count, to);
  }
  constexpr hn::Rebind<std::uint8_t, hn::ScalableTag<float>> kBytes;
  constexpr hn::ScalableTag<std::int32_t> kSigned;
  const Words magnitude_bits = hn::Set(kWords, 0x7F);
  for (int i = 0; i < count; i += kLanes) {
    const Words bits = hn::PromoteTo(kWords, hn::LoadU(kBytes, from + i));
    const Words magnitude = hn::And(bits, magnitude_bits);
    const Floats normal = hn::BitCast(
        kFloats, hn::Add(hn::ShiftLeft<20>(magnitude), hn::Set(kWords, (127 - 7) << 23)));
    // Takes away the leading one that a subnormal lacks; for the others this is the larger.
    const Floats subnormal = hn::MulAdd(normal, hn::Set(kFloats, 2), hn::Set(kFloats, -0x1p-6F));
    const Words value = hn::OrAnd(hn::BitCast(kWords, hn::Min(normal, subnormal)),
                                  hn::ShiftLeft<24>(bits), hn::Set(kWords, 0x80000000));
    const Floats scaled = hn::Mul(hn::BitCast(kFloats, value), hn::Set(kFloats, scale));
    const Words exact = hn::BitCast(kWords, scaled);
    const Words odd = hn::And(hn::ShiftRight<16>(exact), hn::Set(kWords, 1));
    const Words rounded = hn::ShiftRight<16>(hn::Add(hn::Add(exact, hn::Set(kWords, 0x7FFF)), odd));
    const auto is_number =
        hn::And(hn::Lt(hn::BitCast(kSigned, magnitude), hn::BitCast(kSigned, magnitude_bits)),
                hn::RebindMask(kSigned, hn::Eq(scaled, scaled)));
    const auto halves =
        hn::IfThenElse(is_number, hn::BitCast(kSigned, rounded), hn::Set(kSigned, 0x7FFF));
    hn::StoreU(hn::DemoteTo(kHalves, halves), kHalves, to + i);
  }
}

inline void add_scaled(const float* row, float factor, std::int64_t count, float* sum) {
  for (std::int64_t i = 0; i < count; ++i) sum[i] += factor * row[i];
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
