#pragma once

// From a step's logits to its weights, for a thread's share of two rows. `scale` is `late_scale`.

#include "attention/kernels/block.cuh"
#include "device/softmax.cuh"

namespace sparsetile::attn {

/// Raises the references that the logits have outgrown, and gives the factors for earlier sums.
template <int kCount>
ST_DEVICE void raise_references(const float (&logits)[kCount], float scale, SoftmaxRow (&rows)[2],
                                float (&factors)[2]) {
  float peaks[4] = {logits[0], logits[1], logits[2], logits[3]};
  ST_UNROLL
  for (int i = 4; i < kCount; ++i) peaks[i % 4] = ptx::max(peaks[i % 4], logits[i]);
  ST_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float peak = max_over_lanes<1, 4>(ptx::max(peaks[2 * half], peaks[2 * half + 1]));
    factors[half] = rows[half].rebase(peak * scale);
  }
}

template <Half kType, int kCount>
ST_DEVICE void exponentiate(const float (&logits)[kCount], float scale, const SoftmaxRow (&rows)[2],
                            u32 (&fragments)[kCount / 8][4], float (&sums)[2]) {
  float weights[kCount];
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int half = i / 2 % 2;
    weights[i] = ptx::exp2(ptx::fma(logits[i], scale, -rows[half].reference));
    sums[half] = column_slot(i) == 0 ? weights[i] : sums[half] + weights[i];
  }
  ST_UNROLL
  for (int k = 0; k < kCount / 8; ++k) pack_fragment<kType>(fragments[k], weights, k);
}

/// Seeks no maximum unless it must: a logit that outgrew its reference shows in the sum. Only then
/// does the whole warp call `rescale(factors)`, for what it has summed of the values.
template <Half kType, int kCount, class Rescale>
ST_DEVICE void weigh(const float (&logits)[kCount], float scale, SoftmaxRow (&rows)[2],
                     u32 (&fragments)[kCount / 8][4], const Rescale& rescale) {
  constexpr float kSafeSum = (1 << static_cast<int>(SoftmaxRow::kSlack)) - 1;
  float sums[2];
  exponentiate<kType>(logits, scale, rows, fragments, sums);
  if (ptx::ballot(ptx::max(sums[0], sums[1]) > kSafeSum) != 0) {
    float factors[2];
    raise_references(logits, scale, rows, factors);
    rescale(factors);
    exponentiate<kType>(logits, scale, rows, fragments, sums);
  }
  rows[0].sum += sums[0];
  rows[1].sum += sums[1];
}

}  // namespace sparsetile::attn
