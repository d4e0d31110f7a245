#pragma once

// Exact top-k, which normally reads a row once:
//
// 1. A sample of the window gives a floor that a few more than k scores should reach.
// 2. The scores that reach it go to a list of candidates in shared memory, in any order.
// 3. A radix selection finds the kth candidate, by score and then by position.
// 4. The winners set bits in a bitmap, which gives their positions in ascending order.
//
// If the list overflows or has fewer than k, steps 3 and 4 run on the row itself, so the sample
// decides only the speed. When rows are few, several blocks take step 2 on a part of one row each,
// join their lists in global memory, and the last of them to arrive goes on.

#include "core/arithmetic.h"
#include "indexer/kernels/candidates.cuh"

namespace sparsetile::indexer {

ST_DEVICE int bit_length(u32 value) {
  ST_UNROLL
  for (int shift = 1; shift < 32; shift *= 2) value |= value >> shift;
  return ptx::count_bits(value);
}

/// Ranks a lower position higher.
ST_DEVICE u32 position_key(i32 position) { return ~position & ((1U << kPositionBits) - 1); }

/// The winners are the keys above `key`, and those equal to it up to `last_position`.
struct Winners {
  u32 key = kLowestKey;
  i32 last_position = 1 << kPositionBits;

  ST_DEVICE bool include(u32 other, i32 position) const {
    // One wide comparison, which needs no branch.
    return (u64{other} << 32 | static_cast<u32>(last_position)) >=
           (u64{key} << 32 | static_cast<u32>(position));
  }
};

/// `source` has more than `k` keys, all in `span`.
template <class Source>
ST_DEVICE Winners find_winners(SelectStorage& storage, const Source& source, const Span& span,
                               const Window& window, i32 k) {
  const Cut by_score = find_cut(storage, span, k, 0, [&](const auto& use) {
    source.for_each(window, [&](u32 key, i32 /*position*/) { use(key); });
  });
  if (by_score.bound < kLowestKey) return {};
  if (by_score.ties == 0) return {by_score.bound};
  const Cut by_position =
      find_cut(storage, {0, kPositionBits}, by_score.ties, 0, [&](const auto& use) {
        source.for_each(window, [&](u32 key, i32 position) {
          if (key == by_score.bound) use(position_key(position));
        });
      });
  return {by_score.bound, static_cast<i32>(position_key(static_cast<i32>(by_position.bound)))};
}

/// Writes `first` plus the position of each set bit, from `picks` on. Gives their number, and
/// clears the bitmap.
ST_DEVICE i32 write_set_bits(SelectStorage& storage, u32* bitmap, i32 words, i32 first, i32* picks,
                             i64 stride) {
  // Runs of an odd length start in different banks.
  const i32 run = ceil_div(words, kSelectThreads) | 1;
  const i32 first_word = ptx::thread_index() * run;
  const i32 end_word = least(first_word + run, words);
  u32 mine = 0;
  ST_NO_UNROLL
  for (i32 word = first_word; word < end_word; ++word) mine += ptx::count_bits(bitmap[word]);
  const device::BlockSum sum = device::block_sum(mine, storage.sums);
  i32* next = picks + sum.before * stride;
  ST_NO_UNROLL
  for (i32 word = first_word; word < end_word; ++word) {
    ST_NO_UNROLL
    for (u32 bits = bitmap[word]; bits != 0; bits &= bits - 1, next += stride) {
      *next = first + word * 32 + ptx::lowest_bit(bits);
    }
    bitmap[word] = 0;
  }
  return static_cast<i32>(sum.total);
}

/// Writes the picks among the `count` keys of `source`. The bitmap is clear.
template <class Source>
ST_DEVICE void write_picks(const SelectParams& params, SelectStorage& storage, const Source& source,
                           i32 count, const Span& span, const Window& window, const Place& place) {
  const Winners winners =
      count > params.count ? find_winners(storage, source, span, window, params.count) : Winners{};
  u32* bitmap = reinterpret_cast<u32*>(&storage + 1);
  i32* picks = device::address_of<i32>(params.picks, place.batch, place.query);
  const i64 stride = params.picks.strides[2];
  i32 written = 0;
  ST_NO_UNROLL
  for (i32 first = window.start; first < window.end; first += params.bitmap_words * 32) {
    const Window range{first, least(first + params.bitmap_words * 32, window.end)};
    if (first != window.start) ptx::sync_block();
    source.for_each(range, [&](u32 key, i32 position) {
      const auto bit = static_cast<u32>(position - first);
      const bool wins = winners.include(key, position);
      const bool in_range = range.holds(position);
      if (wins && in_range) ptx::atomic_or(bitmap + bit / 32, 1U << bit % 32);
    });
    ptx::sync_block();
    written += write_set_bits(storage, bitmap, ceil_div(range.length(), 32), first,
                              picks + written * stride, stride);
  }
  ST_NO_UNROLL
  for (i32 i = written + ptx::thread_index(); i < params.count; i += kSelectThreads) {
    picks[i * stride] = -1;
  }
}

template <bool kPacked>
ST_DEVICE void select_top(const SelectParams& params) {
  auto& storage = *reinterpret_cast<SelectStorage*>(ptx::shared_memory());
  u32* keys = reinterpret_cast<u32*>(&storage + 1) + params.bitmap_words;
  CandidateList list{keys, reinterpret_cast<i32*>(keys + params.capacity)};
  const i32 row_number = ptx::block_index() / params.parts;
  const i32 part = ptx::block_index() % params.parts;
  const Place place = place_of(params.rows, row_number);
  ST_NO_UNROLL
  for (auto* words = reinterpret_cast<device::Words4*>(&storage) + ptx::thread_index();
       words < reinterpret_cast<device::Words4*>(keys); words += kSelectThreads) {
    *words = {};
  }
  const Window window = block_window<kSelectThreads>(params.rows, place);
  const ScoreRow<kPacked> row(params.scores, place, window);
  ptx::sync_block();

  const bool all_fit = window.length() <= params.capacity;
  const i32 rank = all_fit ? 0 : sample_rank(params.count, params.samples, window.length());
  const bool lists = all_fit || i64{rank} * window.length() < i64{params.capacity} * params.samples;
  const i32 parts = lists && !all_fit ? params.parts : 1;
  if (part >= parts) return;
  if (lists) {
    const u32 floor = all_fit ? kLowestKey : sample_floor(storage, row, keys, params.samples, rank);
    list_candidates(storage, row, floor, part, parts, list, params.capacity);
    ptx::sync_block();
    if (parts > 1 && !join_lists(params, storage, row_number, list)) return;
    list.count = static_cast<i32>(storage.candidates);
    if (list.count <= params.capacity && (list.count >= params.count || floor == kLowestKey)) {
      list.pad(floor);
      const Span span{floor, bit_length(storage.spread)};
      write_picks(params, storage, list, list.count, span, window, place);
      return;
    }
  }
  write_picks(params, storage, row, window.length(), {0, 32}, window, place);
}

}  // namespace sparsetile::indexer
