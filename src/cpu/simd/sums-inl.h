// Weighted sums of rows, with the same bits on every instruction set.

#if defined(SPARSETILE_CPU_SIMD_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_SUMS_INL_H
#undef SPARSETILE_CPU_SIMD_SUMS_INL_H
#else
#define SPARSETILE_CPU_SIMD_SUMS_INL_H
#endif

#include "cpu/simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

// Elsewhere Highway's MulAdd rounds the product.
constexpr bool kFusesMultiplyAdd = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 ||
                                   (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128);

/// Two vectors of columns. Those of bfloat16 are the even and the odd ones, which need no shuffle.
struct ColumnPair {
  Floats first;
  Floats second;
};

template <DType kType>
HWY_INLINE ColumnPair load_pair(const void* row, std::int64_t column) {
  if constexpr (kType == DType::kFloat32) {
    const float* from = static_cast<const float*>(row) + column;
    return {hn::LoadU(kFloats, from), hn::LoadU(kFloats, from + kLanes)};
  } else if constexpr (kType == DType::kBFloat16) {
    Words words;
    std::memcpy(static_cast<void*>(&words), static_cast<const std::uint16_t*>(row) + column,
                sizeof words);
    return {hn::BitCast(kFloats, hn::ShiftLeft<16>(words)),
            hn::BitCast(kFloats, hn::And(words, hn::Set(kWords, 0xFFFF0000)))};
  } else {
    const std::uint16_t* from = static_cast<const std::uint16_t*>(row) + column;
    return {hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, hn::LoadU(kHalves, from))),
            hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, hn::LoadU(kHalves, from + kLanes)))};
  }
}

/// Every NaN becomes the one whose leading bits are 0x7FFF in each type.
HWY_INLINE Floats unless_nan(Floats sum, Floats value) {
  return hn::IfThenElse(hn::Eq(sum, sum), value, hn::BitCast(kFloats, hn::Set(kWords, 0x7FFFFFFF)));
}

/// The nearest bfloat16, in each word's upper half.
HWY_INLINE Words round_to_bfloat16(Floats sum) {
  const Words exact = hn::BitCast(kWords, sum);
  const Words odd = hn::And(hn::ShiftRight<16>(exact), hn::Set(kWords, 1));
  const Words rounded = hn::Add(hn::Add(exact, hn::Set(kWords, 0x7FFF)), odd);
  return hn::BitCast(kWords, unless_nan(sum, hn::BitCast(kFloats, rounded)));
}

template <DType kType>
HWY_INLINE void store_pair(const ColumnPair& sums, void* row, std::int64_t column) {
  if constexpr (kType == DType::kFloat32) {
    float* to = static_cast<float*>(row) + column;
    hn::StoreU(unless_nan(sums.first, sums.first), kFloats, to);
    hn::StoreU(unless_nan(sums.second, sums.second), kFloats, to + kLanes);
  } else if constexpr (kType == DType::kBFloat16) {
    const Words words = hn::OrAnd(hn::ShiftRight<16>(round_to_bfloat16(sums.first)),
                                  round_to_bfloat16(sums.second), hn::Set(kWords, 0xFFFF0000));
    std::memcpy(static_cast<std::uint16_t*>(row) + column, &words, sizeof words);
  } else {
    std::uint16_t* to = static_cast<std::uint16_t*>(row) + column;
    const auto first = hn::DemoteTo(kFloat16s, unless_nan(sums.first, sums.first));
    const auto second = hn::DemoteTo(kFloat16s, unless_nan(sums.second, sums.second));
    hn::StoreU(hn::BitCast(kHalves, first), kHalves, to);
    hn::StoreU(hn::BitCast(kHalves, second), kHalves, to + kLanes);
  }
}

/// Takes `kPairs` pairs at a time, while they fit.
template <DType kType, int kPairs>
std::int64_t sum_pairs(std::span<const WeightedRow> terms, float start, std::int64_t column,
                       std::int64_t end, void* out) {
  constexpr std::int64_t kPairColumns = std::int64_t{2} * kLanes;
  for (; column + kPairs * kPairColumns <= end; column += kPairs * kPairColumns) {
    ColumnPair sums[kPairs];
    SPARSETILE_UNROLL
    for (ColumnPair& sum : sums) sum = {hn::Set(kFloats, start), hn::Set(kFloats, start)};
    for (const WeightedRow& term : terms) {
      const Floats weight = hn::Set(kFloats, term.weight);
      SPARSETILE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const ColumnPair pair = load_pair<kType>(term.row, column + i * kPairColumns);
        sums[i] = {hn::MulAdd(weight, pair.first, sums[i].first),
                   hn::MulAdd(weight, pair.second, sums[i].second)};
      }
    }
    SPARSETILE_UNROLL
    for (int i = 0; i < kPairs; ++i) store_pair<kType>(sums[i], out, column + i * kPairColumns);
  }
  return column;
}

template <DType kType>
std::int64_t sum_rows_of(std::span<const WeightedRow> terms, float start, std::int64_t first,
                         std::int64_t end, void* out) {
  if constexpr (kFusesMultiplyAdd && (kType != DType::kFloat16 || kConvertsFloat16)) {
    first = sum_pairs<kType, 4>(terms, start, first, end, out);
    first = sum_pairs<kType, 1>(terms, start, first, end, out);
  }
  return first;
}

inline std::int64_t sum_rows(std::span<const WeightedRow> terms, float start, DType dtype,
                             std::int64_t first, std::int64_t end, void* out) {
  if (dtype == DType::kBFloat16)
    return sum_rows_of<DType::kBFloat16>(terms, start, first, end, out);
  if (dtype == DType::kFloat16) return sum_rows_of<DType::kFloat16>(terms, start, first, end, out);
  return sum_rows_of<DType::kFloat32>(terms, start, first, end, out);
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
