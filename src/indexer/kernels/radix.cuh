#pragma once

// A block finds the value of a given rank, a digit at a time from the top.

#include "device/ptx/reduce.cuh"
#include "device/warp.cuh"
#include "indexer/kernels/rows.cuh"

namespace sparsetile::indexer {

/// The key of the lowest finite number.
inline constexpr u32 kLowestKey = 0x00800000;

/// Keys order as the scores do. -0 and +0 share one, and NaN and -inf have 0.
ST_DEVICE u32 key_of(float score) {
  const u32 bits = ptx::float_to_bits(score + 0.0F);
  const u32 key = bits ^ (static_cast<u32>(static_cast<i32>(bits) >> 31) | 0x80000000);
  return score > ptx::bits_to_float(kMinusInfinityBits) ? key : 0;
}

ST_DEVICE float score_of(u32 key) {
  return ptx::bits_to_float(key >= 0x80000000 ? key ^ 0x80000000 : ~key);
}

/// The values from `low` to below `low + 2 ** bits`.
struct Span {
  u32 low;
  int bits;
};

/// The wanted values are all those above `span`, and the `wanted` largest of the `within` in it.
struct Cut {
  Span span;
  u32 wanted;
  u32 within;
};

/// Sums the values of each warp's last lane, across one barrier. `counts` is in use until the next.
ST_DEVICE device::BlockSum sum_warps(u32 (&counts)[kSelectWarps], u32 value) {
  const int lane = device::lane_index();
  const int warp = ptx::thread_index() / device::kWarpThreads;
  if (lane == device::kWarpThreads - 1) counts[warp] = value;
  ptx::sync_block();
  const u32 count = lane < kSelectWarps ? counts[lane] : 0;
  return {ptx::warp_sum(lane < warp ? count : 0), ptx::warp_sum(count)};
}

/// Finds the bin of the `wanted`th largest value, and clears the histogram. A thread takes two
/// bins, from the top down.
ST_DEVICE Bucket find_bucket(SelectStorage& storage, u32 wanted) {
  static_assert(kBins == 2 * kSelectThreads);
  const u32 top = kBins - 1 - 2 * ptx::thread_index();
  const u32 upper = storage.bins[top];
  const u32 lower = storage.bins[top - 1];
  storage.bins[top] = storage.bins[top - 1] = 0;
  const u32 in_warp = ptx::warp_sum(upper + lower);
  const u32 before = sum_warps(storage.counts[2], in_warp).before;
  if (before < wanted && wanted <= before + in_warp) {
    const u32 above = before + device::warp_inclusive_sum(upper + lower) - upper - lower;
    if (above < wanted && wanted <= above + upper + lower) {
      storage.bucket = wanted <= above + upper ? Bucket{top, above, upper}
                                               : Bucket{top - 1, above + upper, lower};
    }
  }
  ptx::sync_block();
  return storage.bucket;
}

/// Narrows the span of the `wanted`th largest of at least as many values, until `is_enough(cut)` or
/// to one value. `for_each(use)` has the block's threads call `use(value)` once for each. The
/// histogram is clear before and after.
template <class ForEach, class IsEnough>
ST_DEVICE Cut find_cut(SelectStorage& storage, const Span& all, u32 wanted, const ForEach& for_each,
                       const IsEnough& is_enough) {
  Cut cut{all, wanted, ~0U};
  ST_NO_UNROLL
  while (cut.span.bits > 0) {
    const Span span = cut.span;
    const int shift = most(span.bits - kDigitBits, 0);
    const u32 digits = 1U << (span.bits - shift);
    // Values outside the span go to the bin past the last, which is cheaper than a branch.
    u32* bins = storage.bins + (kBins - digits);
    for_each(
        [&](u32 value) { ptx::atomic_add(bins + least((value - span.low) >> shift, digits), 1); });
    ptx::sync_block();
    const Bucket bucket = find_bucket(storage, cut.wanted);
    cut = {{span.low + ((bucket.index - (kBins - digits)) << shift), shift},
           cut.wanted - bucket.above,
           bucket.within};
    if (is_enough(cut)) break;
  }
  return cut;
}

}  // namespace sparsetile::indexer
