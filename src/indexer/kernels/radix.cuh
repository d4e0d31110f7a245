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

/// The wanted values are all those from `bound` up, unless `ties` is above 0: then only that many
/// of the values that equal `bound` are.
struct Cut {
  u32 bound;
  u32 ties;
};

/// Cuts off the `wanted` largest of at least as many kBits-bit values. `for_each(use)` has the
/// block's threads call `use(value)` once for each. The histogram is clear before and after.
template <int kBits, class ForEach>
ST_DEVICE Cut find_cut(SelectStorage& storage, u32 wanted, const ForEach& for_each) {
  constexpr int kThreadBins = (1 << kDigitBits) / kSelectThreads;
  struct alignas(4 * kThreadBins < 16 ? 4 * kThreadBins : 16) Bins {
    u32 count[kThreadBins];
  };
  // Thread 0 has the highest bins, so that the sum before a thread counts larger values.
  const int run = kSelectThreads - 1 - ptx::thread_index();
  Bins& my_bins = reinterpret_cast<Bins*>(storage.words)[run];
  u32 bound = 0;
  ST_NO_UNROLL
  for (int bits_left = kBits; bits_left > 0; bits_left -= kDigitBits) {
    const int shift = most(bits_left - kDigitBits, 0);
    const u32 digits = 1U << (bits_left - shift);
    for_each([&](u32 value) {
      const u32 digit = (value ^ bound) >> shift;
      if (digit < digits) ptx::atomic_add(storage.words + digit, 1);
    });
    ptx::sync_block();
    const Bins bins = my_bins;
    my_bins = {};
    u32 mine = 0;
    ST_UNROLL
    for (int i = 0; i < kThreadBins; ++i) mine += bins.count[i];
    u32 above = device::block_sum(mine, storage.sums).before;
    if (above < wanted && wanted <= above + mine) {
      ST_UNROLL
      for (int i = kThreadBins - 1; i >= 0; above += bins.count[i--]) {
        if (above >= wanted) break;
        storage.digit = run * kThreadBins + i;
        storage.above = above;
        storage.within = bins.count[i];
      }
    }
    ptx::sync_block();
    bound |= storage.digit << shift;
    wanted -= storage.above;
    if (wanted == storage.within) return {bound, 0};
  }
  return {bound, wanted};
}

}  // namespace sparsetile::indexer
