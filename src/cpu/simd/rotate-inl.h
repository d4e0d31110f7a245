// Rotary embeddings. The compiler vectorises the plain loops here for the target.

#if defined(SPARSETILE_CPU_SIMD_ROTATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_ROTATE_INL_H
#undef SPARSETILE_CPU_SIMD_ROTATE_INL_H
#else
#define SPARSETILE_CPU_SIMD_ROTATE_INL_H
#endif

#include <numbers>
#include <span>

#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

/// Doubles of this size lie 1 apart, so the addition rounds.
HWY_INLINE double nearest_integer(double x) { return x + 0x1.8p52 - 0x1.8p52; }

HWY_INLINE void rotate_pair(float angle, float factor, float& x, float& y) {
  // In double, whole turns drop out exactly enough at any position.
  const double turns = angle * (std::numbers::inv_pi / 2);
  const double half_turns = 2 * (turns - nearest_integer(turns));
  const double flips = nearest_integer(half_turns);
  const auto rest = static_cast<float>((half_turns - flips) * std::numbers::pi);
  factor *= static_cast<float>(1 - 2 * flips * flips);

  // Taylor's series, within a quarter turn of 0.
  const float square = rest * rest;
  float sine = 1;
  float cosine = 1;
  SPARSETILE_UNROLL
  for (int n = 12; n > 0; n -= 2) {
    sine = 1 - sine * square * (1.0F / static_cast<float>(n * (n + 1)));
    cosine = 1 - cosine * square * (1.0F / static_cast<float>(n * (n - 1)));
  }
  sine *= rest * factor;
  cosine *= factor;
  const float rotated = x * cosine - y * sine;
  y = x * sine + y * cosine;
  x = rotated;
}

inline void rotate(std::span<const float> frequencies, float place, float factor, bool interleaved,
                   float* HWY_RESTRICT row) {
  const std::size_t pairs = frequencies.size();
  if (interleaved) {
    for (std::size_t i = 0; i < pairs; ++i) {
      rotate_pair(place * frequencies[i], factor, row[2 * i], row[2 * i + 1]);
    }
    return;
  }
  for (std::size_t i = 0; i < pairs; ++i) {
    rotate_pair(place * frequencies[i], factor, row[i], row[pairs + i]);
  }
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
