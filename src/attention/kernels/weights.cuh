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

/// Whether a logit of the warp may have outgrown its reference. It shows in the sums of the
/// weights, so most steps seek no maximum.
ST_DEVICE bool may_have_outgrown(const float (&sums)[2]) {
  constexpr float kSafeSum = (1 << static_cast<int>(SoftmaxRow::kSlack)) - 1;
  return ptx::ballot(ptx::max(sums[0], sums[1]) > kSafeSum) != 0;
}

}  // namespace sparsetile::attn
