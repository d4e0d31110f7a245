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
// with the list in global memory, and the last of them to arrive goes on.

#include "core/arithmetic.h"
#include "device/ptx/grid.cuh"
#include "indexer/kernels/radix.cuh"

namespace sparsetile::indexer {

/// With kPacked, the scores are contiguous float32.
template <bool kPacked>
class ScoreRow {
 public:
  ST_DEVICE ScoreRow(const Scores& scores, const Place& place, const Window& window)
      : window(window) {
    const device::View<3>& view = scores.view;
    const int bytes = kPacked || view.type == device::Scalar::kFloat32 ? 4 : 2;
    row_ = {static_cast<u8*>(view.data) + offset_of(scores, place) * bytes,
            {view.strides[2]},
            view.type};
  }

  /// `column + ahead`, where `ahead` is a constant that can go into the instruction.
  ST_DEVICE float at(i32 column, int ahead = 0) const {
    if constexpr (kPacked) return (static_cast<const float*>(row_.data) + column)[ahead];
    return device::load_float(row_, column + ahead);
  }

  ST_DEVICE float at_or_lowest(i32 column) const {
    return window.holds(column) ? at(column) : ptx::bits_to_float(kMinusInfinityBits);
  }

  /// The block calls `use(score, position)` for at least the positions in `range`.
  template <class Use>
  ST_DEVICE void for_each(const Window& range, const Use& use) const {
    constexpr int kBatch = 4;
    ST_NO_UNROLL
    for (i32 first = range.start + ptx::thread_index(); first < range.end;
         first += kBatch * kSelectThreads) {
      float scores[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) scores[i] = at_or_lowest(first + i * kSelectThreads);
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) use(scores[i], first + i * kSelectThreads);
    }
  }

  Window window;

 private:
  device::View<1> row_;
};

struct CandidateList {
  const Candidate* candidates;
  i32 count;

  template <class Use>
  ST_DEVICE void for_each(const Window& /*range*/, const Use& use) const {
    ST_NO_UNROLL
    for (i32 i = ptx::thread_index(); i < count; i += kSelectThreads) {
      const Candidate candidate = candidates[i];
      use(candidate.score, candidate.position);
    }
  }
};

/// The key of the `rank`th score of an evenly spread sample, or a little less.
template <class Row>
ST_DEVICE u32 sample_floor(SelectStorage& storage, const Row& row, i32 samples, i32 rank) {
  constexpr int kBatch = 4;
  u32* keys = reinterpret_cast<u32*>(&storage + 1);
  const i32 first_run = row.window.start / kSampleRun;
  const float spacing = static_cast<float>(row.window.length()) / static_cast<float>(samples);
  ST_NO_UNROLL
  for (i32 first = ptx::thread_index(); first < samples; first += kBatch * kSelectThreads) {
    float scores[kBatch];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const i32 run = (first + i * kSelectThreads) / kSampleRun;
      const i32 place = first_run + static_cast<i32>((static_cast<float>(run) + 0.5F) * spacing);
      scores[i] = row.at_or_lowest(place * kSampleRun + first % kSampleRun);
    }
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kSelectThreads < samples)
        keys[first + i * kSelectThreads] = key_of(scores[i]);
    }
  }
  const Cut cut = find_cut<32>(storage, rank, [&](const auto& use) {
    ST_NO_UNROLL
    for (i32 i = ptx::thread_index(); i < samples; i += kSelectThreads) use(keys[i]);
  });
  return most(cut.bound, kLowestKey);
}

/// Lists the scores from `floor` up in this block's part of the row. `count` goes on past
/// `capacity` when they do not fit.
template <class Row>
ST_DEVICE void list_candidates(const Row& row, float floor, i32 part, i32 parts, Candidate* list,
                               u32* count, i32 capacity) {
  constexpr int kBatch = 16;
  constexpr int kLanes = device::kWarpThreads;
  constexpr int kWarpColumns = kBatch * kLanes;
  constexpr int kWarps = kSelectThreads / kLanes;
  const Window& window = row.window;
  ST_NO_UNROLL
  for (i32 first =
           window.start / kLanes * kLanes + (part * kWarps + device::warp_index()) * kWarpColumns;
       first < window.end; first += parts * kWarps * kWarpColumns) {
    const i32 column = first + device::lane_index();
    float scores[kBatch];
    if (first >= window.start && first + kWarpColumns <= window.end) {
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) scores[i] = row.at(column, i * kLanes);
    } else {
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) scores[i] = row.at_or_lowest(column + i * kLanes);
    }
    u32 mine = 0;
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) mine += scores[i] >= floor ? 1 : 0;
    const u32 up_to_mine = device::warp_inclusive_sum(mine);
    const u32 taken = device::lane_index() == kLanes - 1 ? ptx::atomic_add(count, up_to_mine) : 0;
    const u32 end = ptx::shuffle(taken, kLanes - 1) + up_to_mine;
    if (end > static_cast<u32>(capacity)) continue;
    Candidate* next = list + (end - mine);
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (scores[i] >= floor) *next++ = {scores[i], column + i * kLanes};
    }
  }
}

/// Ranks a lower position higher.
ST_DEVICE u32 position_key(i32 position) { return ~position & ((1U << kPositionBits) - 1); }

/// The winners are the keys above `key`, and those equal to it from `position_key` up.
struct Winners {
  u32 key = kLowestKey;
  u32 position = 0;

  ST_DEVICE bool include(float score, i32 at) const {
    return key_of(score) > key || (key_of(score) == key && position_key(at) >= position);
  }
};

/// `source` has more than `k` scores.
template <class Source>
ST_DEVICE Winners find_winners(SelectStorage& storage, const Source& source, const Window& window,
                               i32 k) {
  const Cut by_score = find_cut<32>(storage, k, [&](const auto& use) {
    source.for_each(window, [&](float score, i32 /*position*/) { use(key_of(score)); });
  });
  if (by_score.bound < kLowestKey) return {};
  if (by_score.ties == 0) return {by_score.bound};
  const Cut by_position = find_cut<kPositionBits>(storage, by_score.ties, [&](const auto& use) {
    source.for_each(window, [&](float score, i32 position) {
      if (key_of(score) == by_score.bound) use(position_key(position));
    });
  });
  return {by_score.bound, by_position.bound};
}

/// Writes the picks among the `count` scores of `source`. The bitmap is clear.
template <class Source>
ST_DEVICE void write_picks(const SelectParams& params, SelectStorage& storage, const Source& source,
                           i32 count, const Window& window, const Place& place) {
  const Winners winners =
      count > params.count ? find_winners(storage, source, window, params.count) : Winners{};
  i32* picks = device::address_of<i32>(params.picks, place.batch, place.query);
  const i64 stride = params.picks.strides[2];
  i32 written = 0;
  ST_NO_UNROLL
  for (i32 first = window.start; first < window.end; first += kBitmapWords * 32) {
    const Window range{first, least(first + kBitmapWords * 32, window.end)};
    if (first != window.start) ptx::sync_block();
    source.for_each(range, [&](float score, i32 position) {
      if (!range.holds(position) || !winners.include(score, position)) return;
      const auto bit = static_cast<u32>(position - first);
      ptx::atomic_or(storage.words + bit / 32, 1U << bit % 32);
    });
    ptx::sync_block();
    // Runs of an odd length start in different banks.
    const i32 words = ceil_div(range.length(), 32);
    const i32 run = ceil_div(words, kSelectThreads) | 1;
    const i32 first_word = ptx::thread_index() * run;
    const i32 end_word = least(first_word + run, words);
    u32 mine = 0;
    ST_NO_UNROLL
    for (i32 word = first_word; word < end_word; ++word) {
      mine += ptx::count_bits(storage.words[word]);
    }
    const device::BlockSum sum = device::block_sum(mine, storage.sums);
    i64 next = (written + static_cast<i32>(sum.before)) * stride;
    ST_NO_UNROLL
    for (i32 word = first_word; word < end_word; ++word) {
      ST_NO_UNROLL
      for (u32 bits = storage.words[word]; bits != 0; bits &= bits - 1, next += stride) {
        picks[next] = first + word * 32 + ptx::lowest_bit(bits);
      }
      storage.words[word] = 0;
    }
    written += static_cast<i32>(sum.total);
  }
  ST_NO_UNROLL
  for (i32 i = written + ptx::thread_index(); i < params.count; i += kSelectThreads) {
    picks[i * stride] = -1;
  }
}

/// Lists candidates together with the row's other blocks. Gives false in all but the last to
/// finish, which brings the list into its shared memory.
template <class Row>
ST_DEVICE bool list_together(const SelectParams& params, SelectStorage& storage, const Row& row,
                             float floor, i32 row_number, i32 part) {
  Meeting& meeting = params.meetings[row_number];
  Candidate* list = params.lists + static_cast<i64>(row_number) * params.capacity;
  list_candidates(row, floor, part, params.parts, list, &meeting.candidates, params.capacity);
  ptx::sync_block();
  bool last = false;
  if (ptx::thread_index() == 0) {
    ptx::fence_device();
    last = ptx::atomic_add(&meeting.arrivals, 1) + 1 == static_cast<u32>(params.parts);
    ptx::fence_device();
  }
  if (!ptx::sync_threads_any(1, kSelectThreads, last)) return false;
  const u32 count = meeting.candidates;
  if (ptx::thread_index() == 0) storage.candidates = count;
  if (count > static_cast<u32>(params.capacity)) return true;
  constexpr int kBatch = 8;
  auto* near = reinterpret_cast<Candidate*>(&storage + 1);
  ST_NO_UNROLL
  for (u32 first = ptx::thread_index(); first < count; first += kBatch * kSelectThreads) {
    Candidate batch[kBatch];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) batch[i] = list[least(first + i * kSelectThreads, count - 1)];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kSelectThreads < count) near[first + i * kSelectThreads] = batch[i];
    }
  }
  return true;
}

template <bool kPacked>
ST_DEVICE void select_top(const SelectParams& params) {
  auto& storage = *reinterpret_cast<SelectStorage*>(ptx::shared_memory());
  auto* candidates = reinterpret_cast<Candidate*>(&storage + 1);
  const i32 row_number = ptx::block_index() / params.parts;
  const i32 part = ptx::block_index() % params.parts;
  const Place place = place_of(params.rows, row_number);
  const Window window = block_window<kSelectThreads>(params.rows, place);
  const ScoreRow<kPacked> row(params.scores, place, window);
  ST_NO_UNROLL
  for (i32 i = ptx::thread_index(); i < kBitmapWords / 4; i += kSelectThreads) {
    reinterpret_cast<device::Words4*>(storage.words)[i] = {};
  }
  if (ptx::thread_index() == 0) storage.candidates = 0;
  ptx::sync_block();

  const bool all_fit = window.length() <= params.capacity;
  const i32 rank = all_fit ? 0 : sample_rank(params.count, params.samples, window.length());
  const bool lists = all_fit || i64{rank} * window.length() < i64{params.capacity} * params.samples;
  const bool together = params.parts > 1 && lists && !all_fit;
  if (part > 0 && !together) return;
  // Only the scoring kernel can still be running, and it does not write the windows.
  ptx::wait_for_previous_kernel();
  if (lists) {
    const u32 floor = all_fit ? kLowestKey : sample_floor(storage, row, params.samples, rank);
    if (!together) {
      list_candidates(row, score_of(floor), 0, 1, candidates, &storage.candidates, params.capacity);
    } else if (!list_together(params, storage, row, score_of(floor), row_number, part)) {
      return;
    }
    ptx::sync_block();
    const auto count = static_cast<i32>(storage.candidates);
    if (count <= params.capacity && (count >= params.count || floor == kLowestKey)) {
      write_picks(params, storage, CandidateList{candidates, count}, count, window, place);
      return;
    }
  }
  write_picks(params, storage, row, window.length(), window, place);
}

}  // namespace sparsetile::indexer
