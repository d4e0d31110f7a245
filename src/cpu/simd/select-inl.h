// The two passes that a selection makes over scores.

#if defined(SPARSETILE_CPU_SIMD_SELECT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_SELECT_INL_H
#undef SPARSETILE_CPU_SIMD_SELECT_INL_H
#else
#define SPARSETILE_CPU_SIMD_SELECT_INL_H
#endif

#include <bit>

#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

inline int keep_above(std::span<const float> scores, std::uint32_t first_position, float bar,
                      float* kept, std::uint32_t* positions) {
  constexpr int kRun = 64;
  int count = 0;
  const auto keep = [&](std::size_t i) {
    kept[count] = scores[i];
    positions[count++] = first_position + i;
  };
  std::size_t first = 0;
  for (; first + kRun <= scores.size(); first += kRun) {
    std::uint64_t above = 0;
    SPARSETILE_UNROLL
    for (int at = 0; at < kRun; at += kLanes) {
      const Floats values = hn::LoadU(kFloats, scores.data() + first + at);
      std::uint8_t bytes[8] = {};
      hn::StoreMaskBits(kFloats, hn::Gt(values, hn::Set(kFloats, bar)), bytes);
      above |= (bytes[0] | std::uint64_t{bytes[1]} << 8) << at;
    }
    for (; above != 0; above &= above - 1) keep(first + std::countr_zero(above));
  }
  for (; first < scores.size(); ++first) {
    if (scores[first] > bar) keep(first);
  }
  return count;
}

// The compiler vectorises this for the target.
inline int count_at_least(std::span<const float> scores, float bar) {
  int count = 0;
  for (const float score : scores) count += score >= bar ? 1 : 0;
  return count;
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
