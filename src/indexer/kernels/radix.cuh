#pragma once

// A block finds the value of a given rank, a digit at a time from the top.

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

/// The wanted values are all those from `bound` up, unless `ties` is above 0: then only that many
/// of the values that equal `bound` are.
struct Cut {
  u32 bound;
  u32 ties;
};

/// Of the 32 lanes' counts, taken from lane 0 on, the one that reaches `wanted`.
ST_DEVICE Bucket reaching_lane(u32 count, u32 wanted) {
  const u32 sum = device::warp_inclusive_sum(count);
  const int lane = ptx::lowest_bit(ptx::ballot(sum >= wanted));
  return {static_cast<u32>(lane), ptx::shuffle(sum - count, lane), ptx::shuffle(count, lane)};
}

/// One warp finds the bin of the `wanted`th largest value, and clears the histogram.
ST_DEVICE void find_bucket(SelectStorage& storage, u32 wanted) {
  constexpr int kLanes = device::kWarpThreads;
  constexpr int kVectors = kBins / kLanes / 4;
  static_assert(kBins == kLanes * kLanes);
  const int lane = device::lane_index();
  auto* vectors = reinterpret_cast<device::Words4*>(storage.bins);
  u32 in_run = 0;
  ST_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    // Neighbouring lanes start in different banks.
    const device::Words4 counts = vectors[(kLanes - 1 - lane) * kVectors + (i ^ lane % kVectors)];
    in_run += counts.word[0] + counts.word[1] + counts.word[2] + counts.word[3];
  }
  const Bucket run = reaching_lane(in_run, wanted);
  const u32 top = kBins - 1 - run.index * kLanes;
  const Bucket bin = reaching_lane(storage.bins[top - lane], wanted - run.above);
  if (lane == 0) storage.bucket = {top - bin.index, run.above + bin.above, bin.within};
  ST_UNROLL
  for (int i = 0; i < kVectors; ++i) vectors[i * kLanes + lane] = {};
}

/// Cuts off the `wanted` largest of at least as many values in `span`, or up to `slack` more.
/// `for_each(use)` has the block's threads call `use(value)` once for each. The histogram is clear
/// before and after.
template <class ForEach>
ST_DEVICE Cut find_cut(SelectStorage& storage, Span span, u32 wanted, u32 slack,
                       const ForEach& for_each) {
  ST_NO_UNROLL
  while (span.bits > 0) {
    const int shift = most(span.bits - kDigitBits, 0);
    const u32 digits = 1U << (span.bits - shift);
    // Values outside the span go to the bin past the last, which is cheaper than a branch.
    u32* bins = storage.bins + (kBins - digits);
    for_each(
        [&](u32 value) { ptx::atomic_add(bins + least((value - span.low) >> shift, digits), 1); });
    ptx::sync_block();
    if (device::warp_index() == 0) find_bucket(storage, wanted);
    ptx::sync_block();
    const Bucket bucket = storage.bucket;
    span = {span.low + ((bucket.index - (kBins - digits)) << shift), shift};
    wanted -= bucket.above;
    if (bucket.within - wanted <= slack) return {span.low, 0};
  }
  return {span.low, wanted};
}

}  // namespace sparsetile::indexer
