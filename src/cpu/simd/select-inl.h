// The two passes that a selection makes over scores.

#if defined(SPARSETILE_CPU_SIMD_SELECT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_SELECT_INL_H
#undef SPARSETILE_CPU_SIMD_SELECT_INL_H
#else
#define SPARSETILE_CPU_SIMD_SELECT_INL_H
#endif

#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

inline int keep_above(std::span<const float> scores, std::uint32_t first_position, float bar,
                      float* kept, std::uint32_t* positions) {
  std::size_t count = 0;
  std::size_t i = 0;
  Words here = hn::Iota(kWords, first_position);
  for (; i + kLanes <= scores.size(); i += kLanes) {
    const Floats values = hn::LoadU(kFloats, scores.data() + i);
    const auto above = hn::Gt(values, hn::Set(kFloats, bar));
    hn::StoreU(hn::Compress(values, above), kFloats, kept + count);
    hn::StoreU(hn::Compress(here, hn::RebindMask(kWords, above)), kWords, positions + count);
    count += hn::CountTrue(kFloats, above);
    here = hn::Add(here, hn::Set(kWords, kLanes));
  }
  for (; i < scores.size(); ++i) {
    kept[count] = scores[i];
    positions[count] = first_position + i;
    count += scores[i] > bar ? 1 : 0;
  }
  return static_cast<int>(count);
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
