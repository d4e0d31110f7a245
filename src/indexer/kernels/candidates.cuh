#pragma once

// A row of scores, and the list of those that may be picked. Both have `for_each(range, use)`, in
// which the block's threads call `use(key, position)` for at least the positions in `range`.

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

  ST_DEVICE float at_or_lowest(i32 column, int ahead = 0) const {
    return window.holds(column + ahead) ? at(column, ahead)
                                        : ptx::bits_to_float(kMinusInfinityBits);
  }

  /// Where this warp starts in the row's `part`th part.
  ST_DEVICE i32 warp_start(i32 part) const {
    return (window.start & -device::kWarpThreads) + part * kBlockColumns +
           device::warp_index() * kWarpColumns;
  }

  /// Bit `i` tells whether column `first + 32 * i + lane` reaches `floor`.
  ST_DEVICE u32 reaching(i32 first, float floor) const {
    constexpr int kLanes = device::kWarpThreads;
    const i32 column = first + device::lane_index();
    u32 bits = 0;
    if (kPacked && first >= window.start && first + kWarpColumns <= window.end) {
      ST_UNROLL
      for (int i = 0; i < 32; ++i) bits |= at(column, i * kLanes) >= floor ? 1U << i : 0;
      return bits;
    }
    constexpr int kBatch = 8;
    ST_NO_UNROLL
    for (int batch = 0; batch < 32 && first + batch * kLanes < window.end; batch += kBatch) {
      u32 more = 0;
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        more |= at_or_lowest(column + batch * kLanes, i * kLanes) >= floor ? 1U << i : 0;
      }
      bits |= more << batch;
    }
    return bits;
  }

  template <class Use>
  ST_DEVICE void for_each(const Window& range, const Use& use) const {
    constexpr int kBatch = 8;
    ST_NO_UNROLL
    for (i32 first = range.start + ptx::thread_index(); first < range.end;
         first += kBatch * kSelectThreads) {
      float scores[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) scores[i] = at_or_lowest(first, i * kSelectThreads);
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) use(key_of(scores[i]), first + i * kSelectThreads);
    }
  }

  Window window;

 private:
  device::View<1> row_;
};

/// Lies in shared memory. A thread always reads the same runs of four.
struct CandidateList {
  u32* keys;
  i32* positions;
  i32 count = 0;

  /// Fills the last run with candidates that lose to all others.
  ST_DEVICE void pad(u32 floor) const {
    if (ptx::thread_index() != count / 4 % kSelectThreads) return;
    ST_NO_UNROLL
    for (i32 i = count; i % 4 != 0; ++i) {
      keys[i] = floor;
      positions[i] = -1;
    }
  }

  template <class Use>
  ST_DEVICE void for_each(const Window& /*range*/, const Use& use) const {
    ST_NO_UNROLL
    for (i32 first = 4 * ptx::thread_index(); first < count; first += 4 * kSelectThreads) {
      const device::Words4 four_keys = *reinterpret_cast<const device::Words4*>(keys + first);
      const device::Words4 places = *reinterpret_cast<const device::Words4*>(positions + first);
      ST_UNROLL
      for (int i = 0; i < 4; ++i) use(four_keys.word[i], static_cast<i32>(places.word[i]));
    }
  }
};

/// The rank in the sample whose score at least `k` of the window's reach, unless the sample is
/// kSampleDeviations off.
ST_DEVICE i32 sample_rank(i32 k, i32 samples, i32 length) {
  const float mean = static_cast<float>(k) * static_cast<float>(samples) *
                     ptx::reciprocal(static_cast<float>(length));
  return static_cast<i32>(mean + kSampleDeviations * (ptx::exp2(ptx::log2(mean) / 2) + 1));
}

/// The key of the `rank`th score of an evenly spread sample, or a little less. The sample lies in
/// `keys`.
template <class Row>
ST_DEVICE u32 sample_floor(SelectStorage& storage, const Row& row, u32* keys, i32 samples,
                           i32 rank) {
  constexpr int kBatch = kSampleMultiple / kSelectThreads;
  const i32 first_run = row.window.start / kSampleRun;
  const float spacing =
      static_cast<float>(row.window.length()) * ptx::reciprocal(static_cast<float>(samples));
  const auto thread = static_cast<u32>(ptx::thread_index());
  ST_NO_UNROLL
  for (u32 first = thread; first < static_cast<u32>(samples); first += kSampleMultiple) {
    const float first_place = (static_cast<float>(first >> kSampleRunBits) + 0.5F) * spacing;
    float scores[kBatch];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      constexpr int kRunsAtOnce = kSelectThreads / kSampleRun;
      const auto run = static_cast<i32>(ptx::fma(i * kRunsAtOnce, spacing, first_place));
      scores[i] = row.at_or_lowest((first_run + run) * kSampleRun + thread % kSampleRun);
    }
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) keys[first + i * kSelectThreads] = key_of(scores[i]);
  }
  const Cut cut = find_cut(storage, {0, 32}, rank, rank / 16, [&](const auto& use) {
    ST_NO_UNROLL
    for (u32 first = thread; first < static_cast<u32>(samples); first += kSampleMultiple) {
      u32 batch[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = keys[first + i * kSelectThreads];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) use(batch[i]);
    }
  });
  return most(cut.bound, kLowestKey);
}

/// Lists the scores from `floor` up in this block's part of the row. `storage.candidates` goes on
/// past `capacity` when they do not fit.
template <class Row>
ST_DEVICE void list_candidates(SelectStorage& storage, const Row& row, u32 floor, i32 part,
                               i32 parts, const CandidateList& list, i32 capacity) {
  constexpr int kLanes = device::kWarpThreads;
  const int lane = device::lane_index();
  u32 spread = 0;
  ST_NO_UNROLL
  for (i32 first = row.warp_start(part); first < row.window.end; first += parts * kBlockColumns) {
    u32 bits = row.reaching(first, score_of(floor));
    const auto mine = static_cast<u32>(ptx::count_bits(bits));
    const u32 up_to_mine = device::warp_inclusive_sum(mine);
    const u32 total = ptx::shuffle(up_to_mine, kLanes - 1);
    const u32 begin = device::uniform(lane == 0 ? ptx::atomic_add(&storage.candidates, total) : 0);
    if (begin + total > static_cast<u32>(capacity)) break;
    ST_NO_UNROLL
    for (i32* next = list.positions + (begin + up_to_mine - mine); bits != 0; bits &= bits - 1) {
      *next++ = first + lane + ptx::lowest_bit(bits) * kLanes;
    }
    ptx::sync_warp();
    // Reading the few candidates again, from the cache, costs less than keeping every score.
    constexpr int kBatch = 4;
    ST_NO_UNROLL
    for (u32 entry = lane; entry < total; entry += kBatch * kLanes) {
      const auto place = [&](int i) { return begin + least<u32>(entry + i * kLanes, total - 1); };
      float scores[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) scores[i] = row.at(list.positions[place(i)]);
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const u32 key = key_of(scores[i]);
        if (entry + i * kLanes < total) list.keys[place(i)] = key;
        spread |= key - floor;
      }
    }
  }
  ptx::atomic_or(&storage.spread, spread);
}

/// Joins the list to those of the row's other blocks. Gives false in all but the last to come,
/// whose list then holds them all.
ST_DEVICE bool join_lists(const SelectParams& params, SelectStorage& storage, i32 row,
                          const CandidateList& list) {
  Meeting& meeting = params.meetings[row];
  Candidate* joint = params.lists + static_cast<i64>(row) * params.capacity;
  const auto capacity = static_cast<u32>(params.capacity);
  const u32 mine = storage.candidates;
  if (ptx::thread_index() == 0) {
    storage.joint_begin = ptx::atomic_add(&meeting.candidates, mine);
    ptx::atomic_or(&meeting.spread, storage.spread);
  }
  ptx::sync_block();
  const u32 begin = storage.joint_begin;
  ST_NO_UNROLL
  for (u32 i = ptx::thread_index(); i < mine && begin + mine <= capacity; i += kSelectThreads) {
    joint[begin + i] = {list.keys[i], list.positions[i]};
  }
  ptx::sync_block();
  bool last = false;
  if (ptx::thread_index() == 0) {
    // The arrivals carry the count too, which saves the last block a trip to memory.
    const u32 arrival = mine * kMaxParts + 1;
    ptx::fence_device();
    const u32 arrivals = ptx::atomic_add(&meeting.arrivals, arrival) + arrival;
    last = arrivals % kMaxParts == static_cast<u32>(params.parts);
    if (last) ptx::fence_device();
    storage.candidates = arrivals / kMaxParts;
  }
  if (!ptx::sync_threads_any(1, kSelectThreads, last)) return false;
  const u32 count = storage.candidates <= capacity ? storage.candidates : 0;
  const u32 spread = meeting.spread;
  constexpr int kBatch = 4608 / kSelectThreads;
  ST_NO_UNROLL
  for (u32 first = ptx::thread_index(); first < count; first += kBatch * kSelectThreads) {
    Candidate batch[kBatch];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) batch[i] = joint[least(first + i * kSelectThreads, count - 1)];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kSelectThreads >= count) continue;
      list.keys[first + i * kSelectThreads] = batch[i].key;
      list.positions[first + i * kSelectThreads] = batch[i].position;
    }
  }
  if (ptx::thread_index() == 0) storage.spread = spread;
  ptx::sync_block();
  return true;
}

}  // namespace sparsetile::indexer
