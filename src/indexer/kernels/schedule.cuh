#pragma once

// Divides the scoring among the blocks by the windows, which only the device knows. A tile is up
// to a few rows of one sequence, and its work is the blocks of keys that any of them sees.
// Every block lays all tiles' work end to end, and takes an equal share.

#include "core/arithmetic.h"
#include "device/ptx/grid.cuh"
#include "device/warp.cuh"
#include "indexer/kernels/rows.cuh"

namespace sparsetile::indexer {

/// Loading a tile's queries takes about as long as scoring this many blocks of keys for one of
/// them.
inline constexpr int kTileCost = 10;

/// As device::uniform, for a value that came from shared memory or is its address. ptxas drops a
/// plain shuffle of those as needless, and later takes them as divergent all the same. Equal values
/// stay in different registers if their `salt` differs. Only Hopper's kernel gains by it.
template <class T>
ST_DEVICE T agreed(T value, int salt = 0) {
  if constexpr (!device::kIsHopper) return value;
  return device::uniform(device::lane_index() == 0 ? value : static_cast<T>(salt));
}

struct Tile {
  i32 row = 0;
  i32 rows = 0;
  i32 first_block = 0;
  i32 end_block = 0;
};

/// How many of the ascending values are at most `limit`.
template <class T>
ST_DEVICE i32 count_up_to(const T* values, i32 count, T limit) {
  i32 low = 0;
  while (low < count) {
    const i32 middle = (low + count) / 2;
    if (values[middle] <= limit) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

/// What each block of a scoring kernel does first.
ST_DEVICE void start_scoring(const ScoreParams& params) {
  ptx::admit_next_kernel();
  if (ptx::thread_index() != 0 || params.meetings == nullptr) return;
  for (i32 row = ptx::block_index(); row < params.rows.count; row += ptx::block_count()) {
    params.meetings[row].arrivals = 0;
  }
}

/// A block has kScorers warps or warpgroups, each of which takes kScorerRows rows.
template <int kScorers, int kScorerRows, int kLaunchRows>
class Schedule {
  static constexpr int kTileRows = kScorers * kScorerRows;

 public:
  /// The whole block calls it.
  template <int kWarps>
  ST_DEVICE Schedule(const Rows& rows, RowTable<kLaunchRows>& table, u32 (&sums)[kWarps])
      : table_(table), rows_(rows.count) {
    describe_rows(rows, sums);
    ST_NO_UNROLL
    for (i32 row = ptx::thread_index(); row < rows_; row += kWarps * device::kWarpThreads) {
      const i32 run_start = count_up_to(table.sequence, row, table.sequence[row] - 1);
      const Tile tile = (row - run_start) % kTileRows == 0 ? tile_at(row) : Tile{};
      const i32 blocks = tile.end_block - tile.first_block;
      table.cost_before[row + 1] = blocks > 0 ? (blocks << cost_bits(tile)) + kTileCost : 0;
    }
    if (ptx::thread_index() == 0) table.cost_before[0] = 0;
    const u32 total = accumulate(table.cost_before + 1, sums);
    const auto blocks = static_cast<u32>(ptx::block_count());
    const auto share = [&](u32 block) {
      return total / blocks * block + total % blocks * block / blocks;
    };
    position_ = agreed(share(ptx::block_index()));
    end_ = agreed(share(ptx::block_index() + 1));
  }

  /// This block's part of its next tile, or false at the end.
  ST_DEVICE bool next(Tile& tile) {
    while (position_ < end_) {
      const i32 row = count_up_to(table_.cost_before, rows_, position_) - 1;
      const auto first = static_cast<i32>(table_.cost_before[row] + kTileCost);
      const Tile whole = tile_at(row);
      const i32 from = agreed(most(static_cast<i32>(position_) - first, 0) >> cost_bits(whole));
      position_ = agreed(least(table_.cost_before[row + 1], end_));
      const i32 to = agreed((static_cast<i32>(position_) - first) >> cost_bits(whole));
      if (from >= to) continue;
      const i32 origin = agreed(whole.first_block);
      tile = {agreed(row), agreed(whole.rows), origin + from, origin + to};
      return true;
    }
    return false;
  }

 private:
  /// Where scorers share out the keys, a block of them takes half as long at most.
  ST_DEVICE static int cost_bits(const Tile& tile) {
    return tile.rows > kScorers / 2 * kScorerRows ? 1 : 0;
  }

  /// Replaces each row's value by the sum up to it, between block barriers, and gives the total.
  template <int kWarps>
  ST_DEVICE u32 accumulate(u32* values, u32 (&sums)[kWarps]) const {
    const i32 run = ceil_div(rows_, kWarps * device::kWarpThreads);
    const i32 first = ptx::thread_index() * run;
    const i32 last = least(first + run, rows_);
    ptx::sync_block();
    u32 mine = 0;
    ST_NO_UNROLL
    for (i32 row = first; row < last; ++row) mine += values[row];
    const device::BlockSum sum = device::block_sum(mine, sums);
    u32 running = sum.before;
    ST_NO_UNROLL
    for (i32 row = first; row < last; ++row) values[row] = running += values[row];
    ptx::sync_block();
    return sum.total;
  }

  /// Sequences ascend with the rows, whatever `q_starts` holds: a row's is the number of entries
  /// up to it, less one.
  template <int kWarps>
  ST_DEVICE void describe_rows(const Rows& rows, u32 (&sums)[kWarps]) const {
    constexpr int kThreads = kWarps * device::kWarpThreads;
    const bool ragged = rows.q_starts.data != nullptr;
    u32* entries = table_.cost_before;
    if (ragged) {
      ST_NO_UNROLL
      for (i32 row = ptx::thread_index(); row < rows_; row += kThreads) entries[row] = 0;
      ptx::sync_block();
      ST_NO_UNROLL
      for (i32 i = ptx::thread_index(); i < rows.q_starts_count; i += kThreads) {
        const i64 row = most<i64>(device::load_integer(rows.q_starts, i), rows.first) - rows.first;
        if (row < rows_) ptx::atomic_add(entries + row, 1);
      }
      accumulate(entries, sums);
    }
    ST_NO_UNROLL
    for (i32 row = ptx::thread_index(); row < rows_; row += kThreads) {
      const Place place = place_of(rows, row);
      const i32 sequence = ragged ? static_cast<i32>(entries[row]) - 1 : place.batch;
      const bool padding = ragged && (sequence < 0 || sequence == rows.q_starts_count - 1);
      const Window window = padding ? Window{} : given_window(rows, place);
      table_.sequence[row] = sequence;
      table_.start[row] = window.start;
      table_.end[row] = window.end;
    }
    ptx::sync_block();
  }

  ST_DEVICE Tile tile_at(i32 first) const {
    i32 start = 1 << kPositionBits;
    i32 end = 0;
    i32 row = first;
    ST_NO_UNROLL
    for (; row < least(first + kTileRows, rows_); ++row) {
      if (table_.sequence[row] != table_.sequence[first]) break;
      if (table_.start[row] == table_.end[row]) continue;
      start = least(start, table_.start[row]);
      end = most(end, table_.end[row]);
    }
    return {first, row - first, least(start, end) / kBlockKeys, ceil_div(end, kBlockKeys)};
  }

  RowTable<kLaunchRows>& table_;
  i32 rows_;
  u32 position_ = 0;
  u32 end_ = 0;
};

}  // namespace sparsetile::indexer
