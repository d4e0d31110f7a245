#pragma once

// Exact top-k, which normally reads a row once:
//
// 1. A sample of the window gives a floor that a few more than k scores should reach.
// 2. The scores that reach it go to a list of candidates in shared memory, in ascending order.
// 3. A radix selection finds the kth candidate, by score and then by position.
// 4. The winners' positions are written, as they come in the list.
//
// If the list overflows or has fewer than k, steps 3 and 4 run on the row itself, so the sample
// decides only the speed. When rows are few, several blocks take step 2 on a part of one row each,
// join their lists in global memory, and the last of them to arrive goes on.

#include "device/ptx/grid.cuh"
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

/// For a cut whose span holds at most kMaxFinalists keys. A warp ranks one against all the others.
template <class Source>
ST_DEVICE Winners rank_finalists(SelectStorage& storage, const Source& source, const Cut& cut) {
  source.for_each([&](u32 key, i32 position) {
    if ((key - cut.span.low) >> cut.span.bits != 0) return;
    storage.finalists[ptx::atomic_add(&storage.finalist_count, 1)] = {key, position};
  });
  ptx::sync_block();
  const Candidate other = storage.finalists[device::lane_index()];
  ST_NO_UNROLL
  for (u32 i = device::warp_index(); i < cut.within; i += kSelectWarps) {
    const Candidate mine = storage.finalists[i];
    const bool counts = Winners{mine.key, mine.position}.include(other.key, other.position);
    if (ptx::warp_sum(counts ? 1 : 0) == cut.wanted) storage.last_winner = mine;
  }
  ptx::sync_block();
  return {storage.last_winner.key, storage.last_winner.position};
}

/// `source` has more than `k` keys, all in `span`.
template <class Source>
ST_DEVICE Winners find_winners(SelectStorage& storage, const Source& source, const Span& span,
                               i32 k) {
  const auto is_exact = [](const Cut& cut) { return cut.within == cut.wanted; };
  const auto for_each_key = [&](const auto& use) {
    source.for_each([&](u32 key, i32 /*position*/) { use(key); });
  };
  const Cut by_score = find_cut(storage, span, k, for_each_key, [&](const Cut& cut) {
    return is_exact(cut) || cut.within <= kMaxFinalists;
  });
  const u32 bound = by_score.span.low;
  if (bound < kLowestKey) return {};
  if (is_exact(by_score)) return {bound};
  if (by_score.within <= kMaxFinalists) return rank_finalists(storage, source, by_score);
  const auto for_each_tie = [&](const auto& use) {
    source.for_each([&](u32 key, i32 position) {
      if (key == bound) use(position_key(position));
    });
  };
  const Cut by_position =
      find_cut(storage, {0, kPositionBits}, by_score.wanted, for_each_tie, is_exact);
  return {bound, static_cast<i32>(position_key(static_cast<i32>(by_position.span.low)))};
}

/// For a list whose keys lack their lower halves. Those matter only where the upper half is that of
/// the `k`th, so only they are read from `row`.
template <class Row>
ST_DEVICE Winners find_winners_of_halves(SelectStorage& storage, const CandidateList& list,
                                         const Row& row, const Span& span, i32 k) {
  const auto for_each_key = [&](const auto& use) {
    list.for_each([&](u32 key, i32 /*position*/) { use(key); });
  };
  const Cut rough = find_cut(storage, span, k, for_each_key,
                             [](const Cut& cut) { return cut.span.bits <= kHalfBits; });
  // As -0 ties with +0, the scores that round to zero lie on both sides of its key.
  const Span sharp{rough.span.low - (1U << kHalfBits), kHalfBits + 1};
  list.sharpen(row, rough.span.low, sharp.low);
  return find_winners(storage, list, sharp, rough.wanted);
}

/// Writes the winners among the keys of `source`. Each warp takes a run of them, first to count its
/// winners and then to write them.
template <class Source>
ST_DEVICE void write_picks(const SelectParams& params, SelectStorage& storage, const Source& source,
                           const Winners& winners) {
  constexpr int kLanes = device::kWarpThreads;
  constexpr int kStep = Source::kBatch * kLanes;
  const i32 run = ceil_div(source.size(), kSelectWarps * kStep) * kStep;
  const auto for_each_in_run = [&](const auto& use) {
    const i32 begin = device::warp_index() * run;
    ST_NO_UNROLL
    for (i32 first = begin; first < least(begin + run, source.size()); first += kStep) {
      Candidate batch[Source::kBatch];
      ST_UNROLL
      for (int i = 0; i < Source::kBatch; ++i)
        batch[i] = source.at(first + i * kLanes + device::lane_index());
      ST_UNROLL
      for (int i = 0; i < Source::kBatch; ++i) {
        use(winners.include(batch[i].key, batch[i].position), batch[i].position);
      }
    }
  };
  u32 mine = 0;
  for_each_in_run([&](bool wins, i32 /*position*/) { mine += wins ? 1 : 0; });
  const device::BlockSum sum = sum_warps(storage.counts[2], ptx::warp_sum(mine));

  i32* picks = storage.picks;
  const i64 stride = params.picks.strides[2];
  const u32 lanes_below = (1U << device::lane_index()) - 1;
  u32 written = sum.before;
  for_each_in_run([&](bool wins, i32 position) {
    const u32 lanes = ptx::ballot(wins);
    if (wins) picks[(written + ptx::count_bits(lanes & lanes_below)) * stride] = position;
    written += ptx::count_bits(lanes);
  });
  ST_NO_UNROLL
  for (i32 i = static_cast<i32>(sum.total) + ptx::thread_index(); i < params.count;
       i += kSelectThreads) {
    picks[i * stride] = -1;
  }
}

/// The columns that one of `parts` blocks lists: whole rounds of kBlockColumns, from `origin` on.
ST_DEVICE Window part_of(i32 origin, i32 rounds, i32 part, i32 parts) {
  return {origin + part * rounds / parts * kBlockColumns,
          origin + (part + 1) * rounds / parts * kBlockColumns};
}

/// Each row has a block, and the other blocks go to the long rows by their lengths, which only the
/// device knows. The whole block calls it, after it has begun to clear `storage`.
ST_DEVICE Task deal_blocks(const SelectParams& params, SelectStorage& storage) {
  const i32 block = ptx::block_index();
  if (params.parts == 1) return {block, 0, 1};
  if (params.rows.count == 1) return {0, block, params.parts};
  const i32 row = ptx::thread_index();
  const bool exists = row < params.rows.count;
  const i32 length = exists ? given_window(params.rows, place_of(params.rows, row)).length() : 0;
  const u32 rounds = length >= kMinSharedColumns ? length / kBlockColumns : 0;
  const u32 up_to_mine = device::warp_inclusive_sum(rounds);
  ptx::sync_block();
  const device::BlockSum sum = sum_warps(storage.counts[0], up_to_mine);
  const auto spare = static_cast<u32>(ptx::block_count() - params.rows.count);
  const auto spare_for = [&](u32 dealt) {
    return static_cast<i32>(spare * dealt / most(sum.total, 1U));
  };
  const i32 before = spare_for(sum.before + up_to_mine - rounds);
  const i32 parts = least(1 + spare_for(sum.before + up_to_mine) - before, params.parts);
  const i32 part = block - (row + before);
  if (exists && part >= 0 && part < parts) storage.task = {row, part, parts};
  ptx::sync_block();
  return storage.task;
}

/// With kAlone a block has a multiprocessor to itself.
template <RowForm kForm, bool kAlone>
ST_DEVICE void select_top(const SelectParams& params) {
  constexpr bool kHalved = kForm == RowForm::kHalves;
  constexpr RowForm kListed = kHalved ? RowForm::kUpperHalves : kForm;
  // Loading ahead hides latency. Whole scores then take the registers of a second resident block.
  constexpr bool kLoadsAhead = kAlone || kHalved;
  // The other variants run only where rows outnumber the multiprocessors.
  constexpr bool kMayShare = kAlone || kForm == RowForm::kAny;
  auto& storage = *reinterpret_cast<SelectStorage*>(ptx::shared_memory());
  // The sample lies where the candidates will.
  auto* sample = reinterpret_cast<device::Words4*>(&storage + 1);
  u32* keys = reinterpret_cast<u32*>(sample);
  CandidateList list{keys, reinterpret_cast<i32*>(keys + params.capacity)};
  static_assert(sizeof(SelectStorage) <= kSelectThreads * sizeof(device::Words4));
  if (auto* words = reinterpret_cast<device::Words4*>(&storage) + ptx::thread_index();
      words < sample) {
    *words = {};
  }
  const Task task = kMayShare ? deal_blocks(params, storage) : Task{ptx::block_index(), 0, 1};
  if (task.parts == 0) return;
  const Place place = place_of(params.rows, task.row);
  const Window window = block_window<kSelectThreads>(params.rows, place);
  const ScoreRow<kListed> row(params.scores, place, window);
  const ScoreRow<kForm> exact_row(params.scores, place, window);
  const bool is_short = window.length() <= most(params.capacity, kShortColumns);
  const i32 rank = is_short ? 0 : sample_rank(params.count, params.samples, window.length());
  const bool lists =
      !is_short && i64{rank} * window.length() < i64{params.capacity} * params.samples;
  const i32 rounds = ceil_div(window.end - row.origin, kBlockColumns);
  const i32 parts = lists && window.length() >= kMinSharedColumns ? least(task.parts, rounds) : 1;
  const Window columns = part_of(row.origin, rounds, task.part, parts);
  ptx::sync_block();
  if (ptx::thread_index() == 0) {
    storage.picks = device::address_of<i32>(params.picks, place.batch, place.query);
    if constexpr (kMayShare) storage.task = {task.row, task.part, parts};
  }
  ptx::wait_for_previous_kernel();

  if (task.part >= parts) return;
  if (lists) {
    take_sample(row, sample, params.samples);
    WarpScores<kListed> scores;
    if constexpr (kLoadsAhead) scores.load(row, columns.start);
    const u32 floor =
        find_floor<ScoreRow<kListed>::kLostBits>(storage, sample, params.samples, rank);
    list_candidates<kLoadsAhead>(storage, row, columns, scores, floor, list, params.capacity);
    if constexpr (kMayShare) {
      if (storage.task.parts > 1 && !join_lists(params, storage, list)) return;
    }
    if (list.count <= params.capacity && (list.count >= params.count || floor == kLowestKey)) {
      list.pad(floor);
      Winners winners;
      if (const Span span{floor, bit_length(storage.spread)}; list.count > params.count) {
        if constexpr (kHalved) {
          winners = find_winners_of_halves(storage, list, exact_row, span, params.count);
        } else {
          winners = find_winners(storage, list, span, params.count);
        }
      }
      write_picks(params, storage, list, winners);
      return;
    }
  }
  write_picks(params, storage, exact_row,
              window.length() > params.count
                  ? find_winners(storage, exact_row, {0, 32}, params.count)
                  : Winners{});
}

}  // namespace sparsetile::indexer
