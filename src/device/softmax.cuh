#pragma once

// The online softmax of one row. Logits are in base 2, and a masked one is -inf.

#include "device/ptx/math.cuh"

namespace sparsetile::device {

inline constexpr float kLog2E = 1.44269504088896340736F;
inline constexpr float kLn2 = 0.69314718055994530942F;

ST_DEVICE float infinity() { return ptx::bits_to_float(0x7F800000); }

/// One thread's share of a row. The row's threads agree on `reference`, which weights are relative
/// to. It trails the maximum by up to kSlack, so most tiles need no exchange and no rescaling.
struct SoftmaxRow {
  /// Weights reach 2^8, well within float16.
  static constexpr float kSlack = 8;
  /// Finite, so that a row with nothing but masked logits has weights of 0 and not NaN.
  static constexpr float kNoReference = -3e38F;

  float reference = kNoReference;
  float peak = -infinity();
  float sum = 0;

  ST_DEVICE void observe(float logit) { peak = ptx::max(peak, logit); }
  ST_DEVICE bool outgrown() const { return peak - reference > kSlack; }

  /// Takes the largest `peak` of the row's threads, and gives the factor for what was summed so
  /// far.
  ST_DEVICE float rebase(float row_peak) {
    peak = row_peak;
    if (!outgrown()) return 1;
    const float factor = reference == kNoReference ? 1 : ptx::exp2(reference - peak);
    reference = peak;
    sum *= factor;
    return factor;
  }

  ST_DEVICE float weigh(float logit) {
    const float weight = ptx::exp2(logit - reference);
    sum += weight;
    return weight;
  }

  // These need `sum` over the whole row. `sink` is a natural logit, -inf for none.

  /// What the weighted sum of values is multiplied by.
  ST_DEVICE float normaliser(float sink) const {
    return sum == 0 ? 0 : ptx::reciprocal(sum + ptx::exp2(sink * kLog2E - reference));
  }

  ST_DEVICE float lse(float sink) const {
    const float keys = sum == 0 ? -infinity() : (reference + ptx::log2(sum)) * kLn2;
    const float high = keys < sink ? sink : keys;
    const float low = keys < sink ? keys : sink;
    if (low == -infinity()) return high;
    return high + ptx::log2(1 + ptx::exp2((low - high) * kLog2E)) * kLn2;
  }
};

/// Reductions over the lanes that differ in the bits from kFirst up to, not including, kEnd.
template <int kFirst, int kEnd>
ST_DEVICE float max_over_lanes(float value) {
  ST_UNROLL
  for (int bit = kFirst; bit < kEnd; bit *= 2)
    value = ptx::max(value, ptx::shuffle_xor(value, bit));
  return value;
}

template <int kFirst, int kEnd>
ST_DEVICE float sum_over_lanes(float value) {
  ST_UNROLL
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += ptx::shuffle_xor(value, bit);
  return value;
}

}  // namespace sparsetile::device
