#if defined(SPARSETILE_CPU_SIMD_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_SOFTMAX_INL_H
#undef SPARSETILE_CPU_SIMD_SOFTMAX_INL_H
#else
#define SPARSETILE_CPU_SIMD_SOFTMAX_INL_H
#endif

#include <limits>
#include <numbers>

#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

/// e ** x for x <= 0, within 2 ** -22. It is exactly 1 at 0, and 0 where it would be subnormal.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  const Floats log2_e = hn::Set(kFloats, std::numbers::log2e_v<float>);
  // Adding this rounds to an integer n, and leaves the exponent field of 2 ** n in the low bits.
  const Floats rounder = hn::Set(kFloats, 0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, log2_e, rounder);
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  const Floats rest = hn::MulAdd(x, log2_e, hn::Sub(rounder, shifted));
  // The polynomial of least relative error for 2 ** rest, from -1/2 to 1/2.
  Floats series = hn::Set(kFloats, 0.00132647272F);
  SPARSETILE_UNROLL
  for (const float term : {0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F, 1.0F}) {
    series = hn::MulAdd(series, rest, hn::Set(kFloats, term));
  }
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kFloats, -87.0F)), hn::Mul(series, power));
}

/// For the vector of heads that starts at `head`: turns `factor` times the scores of `keys` keys
/// into weights, and updates the running maximum and sum. Keys from `tile.count` on get weight 0.
/// Gives the factor by which the earlier weights have shrunk.
HWY_INLINE Floats softmax_step(const Tile& tile, int head, int keys, float factor, float* scores) {
  const Floats none = hn::Set(kFloats, -std::numeric_limits<float>::infinity());
  const Floats scale = hn::Set(kFloats, factor);
  const Words lane_key = hn::And(hn::Iota(kWords, 0), hn::Set(kWords, kSpan - 1));
  const Floats old_max = hn::Load(kFloats, tile.max + head * kSpan);

  Floats max = old_max;
  for (int key = 0; key < keys; key += kSpan) {
    float* at = scores + key * kVectorHeads;
    Floats logits = hn::Mul(hn::Load(kFloats, at), scale);
    if (key + kSpan > tile.count) {
      const auto present = hn::Lt(lane_key, hn::Set(kWords, std::max(tile.count - key, 0)));
      logits = hn::IfThenElse(hn::RebindMask(kFloats, present), logits, none);
    }
    max = hn::Max(max, logits);
    hn::Store(logits, kFloats, at);
  }
  max = max_of_span(max);
  hn::Store(max, kFloats, tile.max + head * kSpan);

  // While every logit is -inf, subtracting the maximum would give NaN.
  const Floats base = hn::IfThenZeroElse(hn::Eq(max, none), max);
  Floats sum = hn::Zero(kFloats);
  for (int key = 0; key < keys; key += kSpan) {
    float* at = scores + key * kVectorHeads;
    const Floats weights = exp_nonpositive(hn::Sub(hn::Load(kFloats, at), base));
    sum = hn::Add(sum, weights);
    hn::Store(weights, kFloats, at);
  }
  const Floats decay = exp_nonpositive(hn::Sub(old_max, base));
  float* total = tile.sum + head * kSpan;
  hn::Store(hn::MulAdd(hn::Load(kFloats, total), decay, sum), kFloats, total);
  return decay;
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
