#pragma once

// Lists the scores of a row that may be picked, in the order of their positions.

#include "core/arithmetic.h"
#include "device/ptx/pairs.cuh"
#include "device/ptx/signal.cuh"
#include "device/slab.cuh"
#include "indexer/kernels/score_row.cuh"

namespace sparsetile::indexer {

/// Lies in shared memory. In `for_each` a thread always reads the same runs of four.
struct CandidateList {
  static constexpr int kBatch = 3;

  u32* keys;
  i32* positions;
  /// It goes past the capacity when they do not fit.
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

  /// Gives the candidates whose key is `rough` their keys in `row`, and the padding `lowest`. A
  /// thread takes its own runs, several at once, as each is a trip to memory.
  template <class Row>
  ST_DEVICE void sharpen(const Row& row, u32 rough, u32 lowest) const {
    constexpr int kApart = 4 * kSelectThreads;
    ST_NO_UNROLL
    for (i32 first = 4 * ptx::thread_index(); first < count; first += kBatch * kApart) {
      float scores[kBatch][4] = {};
      u32 matches = 0;
      ST_UNROLL
      for (int run = 0; run < kBatch; ++run) {
        const i32 index = first + run * kApart;
        if (index >= count) continue;
        const device::Words4 four_keys = *reinterpret_cast<const device::Words4*>(keys + index);
        const device::Words4 places = *reinterpret_cast<const device::Words4*>(positions + index);
        ST_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (four_keys.word[i] != rough) continue;
          matches |= 1U << (4 * run + i);
          if (index + i < count) scores[run][i] = row.score(static_cast<i32>(places.word[i]));
        }
      }
      ST_UNROLL
      for (int i = 0; i < 4 * kBatch; ++i) {
        const i32 index = first + i / 4 * kApart + i % 4;
        if ((matches >> i & 1) != 0)
          keys[index] = index < count ? key_of(scores[i / 4][i % 4]) : lowest;
      }
    }
  }

  ST_DEVICE i32 size() const { return count; }

  ST_DEVICE Candidate at(i32 index) const {
    return index < count ? Candidate{keys[index], positions[index]} : Candidate{};
  }

  template <class Use>
  ST_DEVICE void for_each(const Use& use) const {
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

/// Writes the keys of an evenly spread sample, four for each thread and kSampleMultiple.
template <class Row>
ST_DEVICE void take_sample(const Row& row, device::Words4* sample, i32 samples) {
  static_assert(kSampleMultiple == 4 * kSelectThreads && kSampleRun == 8);
  const i32 first = row.window.start - (row.window.start - row.origin) % kSampleRun;
  const float spacing =
      static_cast<float>(row.window.length()) * ptx::reciprocal(static_cast<float>(samples));
  ST_NO_UNROLL
  for (u32 four = ptx::thread_index(); four < static_cast<u32>(samples) / 4;
       four += kSelectThreads) {
    const u32 pair = four / 2;
    const auto run = static_cast<i32>((static_cast<float>(pair) + 0.5F) * spacing);
    const i32 column = first + run * kSampleRun + static_cast<i32>(four % 2 * 4);
    float scores[4];
    if (row.has_fours(column, 4)) {
      row.load_four(scores, column);
    } else {
      ST_UNROLL
      for (int i = 0; i < 4; ++i) scores[i] = row.score_or_lowest(column, i);
    }
    sample[four] = {
        {Row::key(scores[0]), Row::key(scores[1]), Row::key(scores[2]), Row::key(scores[3])}};
  }
}

/// The key of the sample's `rank`th score, or a little less.
template <int kLostBits>
ST_DEVICE u32 find_floor(SelectStorage& storage, const device::Words4* sample, i32 samples,
                         u32 rank) {
  const auto for_each = [&](const auto& use) {
    ST_NO_UNROLL
    for (i32 four = ptx::thread_index(); four < samples / 4; four += kSelectThreads) {
      const device::Words4 keys = sample[four];
      ST_UNROLL
      for (int i = 0; i < 4; ++i) use(keys.word[i]);
    }
  };
  const auto is_close = [&](const Cut& cut) {
    return cut.within - cut.wanted <= rank / 16 || (kLostBits > 0 && cut.span.bits <= kLostBits);
  };
  return most(find_cut(storage, {0, 32}, rank, for_each, is_close).span.low, kLowestKey);
}

/// One step of transposing the kUnitBits-wide fields of a word among neighbouring lanes.
template <int kUnitBits, int kLanesApart, u32 kLowerPlaces>
ST_DEVICE u32 swap_fields(u32 bits) {
  constexpr int kShift = kUnitBits * kLanesApart;
  const u32 other = ptx::shuffle_xor(bits, kLanesApart);
  const bool is_upper = (ptx::thread_index() & kLanesApart) != 0;
  const u32 kept = is_upper ? ~kLowerPlaces : kLowerPlaces;
  return (bits & kept) | ((is_upper ? other >> kShift : other << kShift) & ~kept);
}

/// A warp's kWarpColumns scores. Each load of eight lanes is a line of memory, so those lanes hold
/// 256 columns between them, four of each 32 in each.
template <RowForm kForm>
class WarpScores {
  using Row = ScoreRow<kForm>;

 public:
  /// Starts the loads of this warp's part of the block's columns from `first` on.
  ST_DEVICE void load(const Row& row, i32 first) {
    if (!row.has_fours(warp_start(first), kWarpColumns)) return device::clear(scores_);
    const auto thread = static_cast<u32>(ptx::thread_index());
    const i32 column = first + static_cast<i32>(thread / 8 * 256 + thread % 8 * 4);
    ST_UNROLL
    for (int i = 0; i < 8; ++i) row.load_four(scores_ + 4 * i, column, 32 * i);
  }

  /// After `load`: bit `i` tells whether column `first + 32 * thread + i` reaches `floor`.
  ST_DEVICE u32 reaching(const Row& row, i32 first, float floor) const {
    if (!row.has_fours(warp_start(first), kWarpColumns))
      return reaching_one_by_one(row, warp_start(first), floor);
    // Multiply-adds gather the bits, as they issue at twice the rate of integer instructions.
    float halves[2] = {0x1p23F, 0x1p23F};
    ST_UNROLL
    for (int i = 0; i < 32; ++i) {
      halves[i / 16] = ptx::fma(scores_[i] >= floor ? 1.0F : 0.0F, static_cast<float>(1 << i % 16),
                                halves[i / 16]);
    }
    const u32 bits = (ptx::float_to_bits(halves[0]) & 0xFFFF) | ptx::float_to_bits(halves[1]) << 16;
    return swap_fields<4, 1, 0x0F0F0F0F>(
        swap_fields<4, 2, 0x00FF00FF>(swap_fields<4, 4, 0x0000FFFF>(bits)));
  }

 private:
  ST_DEVICE static i32 warp_start(i32 first) { return first + device::warp_index() * kWarpColumns; }

  /// For the ends of a window, and for scores that are not packed.
  ST_DEVICE static u32 reaching_one_by_one(const Row& row, i32 first, float floor) {
    constexpr int kLanes = device::kWarpThreads;
    constexpr int kBatch = 16;
    const int lane = device::lane_index();
    u32 bits = 0;
    ST_NO_UNROLL
    for (int word = 0; word < kLanes && first + word * kLanes < row.window.end; word += kBatch) {
      float scores[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i)
        scores[i] = row.score_or_lowest(first + word * kLanes + lane, i * kLanes);
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const u32 lanes = ptx::ballot(scores[i] >= floor);
        if (lane - word == i) bits = lanes;
      }
    }
    return bits;
  }

  float scores_[32];
};

/// Here four lanes hold 128 columns, eight of each 32 in each. Scratch can be read a little past a
/// window, so its ends need no other way.
template <>
class WarpScores<RowForm::kUpperHalves> {
  using Row = ScoreRow<RowForm::kUpperHalves>;

 public:
  ST_DEVICE void load(const Row& row, i32 first) {
    const auto thread = static_cast<u32>(ptx::thread_index());
    const i32 column = first + static_cast<i32>(thread / 4 * 128 + thread % 4 * 8);
    const Window reach{row.window.start - 7, row.window.end};
    ST_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (!reach.holds(column + 32 * i)) continue;
      eights_[i] = *reinterpret_cast<const device::Words4*>(row.upper_half(column) + 32 * i);
    }
  }

  ST_DEVICE u32 reaching(const Row& row, i32 first, float floor) const {
    const u32 floors = (ptx::float_to_bits(floor) >> 16) * 0x10001;
    // Even columns gather in a word's lower half, and odd ones in its upper.
    u32 sixteens[2] = {};
    ST_UNROLL
    for (int pair = 0; pair < 16; ++pair) {
      sixteens[pair / 8] |= ptx::bfloat16_pairs_reach(eights_[pair / 4].word[pair % 4], floors) &
                            0x20001U << pair % 8 * 2;
    }
    const u32 bits = ((sixteens[0] | sixteens[0] >> 16) & 0xFFFF) |
                     ((sixteens[1] | sixteens[1] << 16) & 0xFFFF0000);
    const auto below = [&](i32 column) {
      const i32 count = device::clamp(column - first - 32 * ptx::thread_index(), 0, 32);
      return static_cast<u32>((u64{1} << count) - 1);
    };
    return swap_fields<8, 1, 0x00FF00FF>(swap_fields<8, 2, 0x0000FFFF>(bits)) &
           below(row.window.end) & ~below(row.window.start);
  }

 private:
  device::Words4 eights_[4] = {};
};

/// A warp fills in the keys of the candidates from `begin` to `end`, and gives the bits that they
/// set in `key - floor`. Reading these few again, from the cache, costs less than keeping every
/// score.
template <class Row>
ST_DEVICE u32 fetch_keys(const Row& row, const CandidateList& list, i32 begin, i32 end, u32 floor) {
  constexpr int kLanes = device::kWarpThreads;
  constexpr int kBatch = 4;
  u32 spread = 0;
  ST_NO_UNROLL
  for (i32 first = begin + device::lane_index(); first < end; first += kBatch * kLanes) {
    float scores[kBatch];
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      scores[i] = row.score(list.positions[least(first + i * kLanes, end - 1)]);
    }
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const u32 key = Row::key(scores[i]);
      if (first + i * kLanes < end) list.keys[first + i * kLanes] = key;
      spread |= key - floor;
    }
  }
  return spread;
}

/// Lists the scores from `floor` up, kBlockColumns of `part` at a time. With kLoadsAhead, each
/// round is loaded during the one before, and `scores` has the first.
template <bool kLoadsAhead, RowForm kForm>
ST_DEVICE void list_candidates(SelectStorage& storage, const ScoreRow<kForm>& row,
                               const Window& part, WarpScores<kForm>& scores, u32 floor,
                               CandidateList& list, i32 capacity) {
  u32 spread = 0;
  int turn = 0;
  ST_NO_UNROLL
  for (i32 first = part.start; first < part.end; first += kBlockColumns, turn ^= 1) {
    const i32 next = first + kBlockColumns;
    if constexpr (!kLoadsAhead) scores.load(row, first);
    u32 bits = scores.reaching(row, first, score_of(floor));
    if (kLoadsAhead && next < part.end) scores.load(row, next);
    const auto mine = static_cast<u32>(ptx::count_bits(bits));
    const u32 up_to_mine = device::warp_inclusive_sum(mine);
    const device::BlockSum sum = sum_warps(storage.counts[turn], up_to_mine);
    const auto begin = static_cast<i32>(list.count + sum.before);
    list.count += static_cast<i32>(sum.total);
    if (list.count > capacity) return;
    i32* place = list.positions + (begin + up_to_mine - mine);
    ST_NO_UNROLL
    for (const i32 column = first + 32 * ptx::thread_index(); bits != 0; bits &= bits - 1) {
      // A float's exponent finds the bit sooner than the instructions that count do.
      *place++ = column - 127 +
                 static_cast<i32>(ptx::float_to_bits(static_cast<float>(bits & -bits)) >> 23);
    }
    ptx::sync_warp();
    const auto in_warp = static_cast<i32>(ptx::shuffle(up_to_mine, device::kWarpThreads - 1));
    spread |= fetch_keys(row, list, begin, begin + in_warp, floor);
  }
  ptx::atomic_or(&storage.spread, spread);
  ptx::sync_block();
}

/// Hands the list to the last of the row's blocks to come. Gives false in the others, and
/// leaves that one with all their lists, end to end.
ST_DEVICE bool join_lists(const SelectParams& params, SelectStorage& storage, CandidateList& list) {
  const i32 parts = storage.task.parts;
  const i32 part = storage.task.part;
  const i32 first_block = ptx::block_index() - part;
  Meeting& meeting = params.meetings[storage.task.row];
  const auto list_of = [&](i32 other) {
    return params.lists + (first_block + other) * params.capacity;
  };
  Candidate* own = list_of(part);
  ST_NO_UNROLL
  for (i32 i = ptx::thread_index(); i < list.count && list.count <= params.capacity;
       i += kSelectThreads) {
    own[i] = list.at(i);
  }
  if (ptx::thread_index() == 0)
    meeting.parts[part] = {static_cast<u32>(list.count), storage.spread};
  ptx::sync_block();
  const bool last = ptx::thread_index() == 0 &&
                    ptx::count_and_acquire(&meeting.arrivals) + 1 == static_cast<u32>(parts);
  if (!ptx::sync_threads_any(1, kSelectThreads, last)) return false;

  // A pair of warps copies a list.
  constexpr int kPairThreads = 2 * device::kWarpThreads;
  constexpr int kBatch = 10;
  const i32 pair = device::warp_index() / 2;
  const u32 in_pair = ptx::thread_index() % kPairThreads;
  Candidate batch[kBatch] = {};
  const auto load_batch = [&](i32 other, u32 first, u32 count) {
    const Candidate* source = list_of(other) + first;
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kPairThreads < count) batch[i] = source[i * kPairThreads];
    }
  };
  // Loading a list's start before its length is known saves a trip.
  if (pair < parts) load_batch(pair, in_pair, params.capacity);
  const int lane = device::lane_index();
  const ListSummary summary = lane < parts ? meeting.parts[lane] : ListSummary{};
  const u32 up_to_mine = device::warp_inclusive_sum(summary.count);
  list.count = static_cast<i32>(ptx::shuffle(up_to_mine, device::kWarpThreads - 1));
  if (list.count > params.capacity) return true;
  if (device::warp_index() == 0) ptx::atomic_or(&storage.spread, summary.spread);
  ST_NO_UNROLL
  for (i32 other = pair; other < parts; other += kSelectThreads / kPairThreads) {
    const u32 count = ptx::shuffle(summary.count, other);
    const u32 begin = ptx::shuffle(up_to_mine, other) - count;
    ST_NO_UNROLL
    for (u32 first = in_pair; first < count; first += kBatch * kPairThreads) {
      if (other != pair || first != in_pair) load_batch(other, first, count);
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kPairThreads >= count) continue;
        list.keys[begin + first + i * kPairThreads] = batch[i].key;
        list.positions[begin + first + i * kPairThreads] = batch[i].position;
      }
    }
  }
  ptx::sync_block();
  return true;
}

}  // namespace sparsetile::indexer
