#pragma once

// Cuts the rows of a flat q into runs that never overlap, whatever q_starts holds, and numbers
// their tiles. Run r holds sequence r - 1; the first and the last are padding.

#include "attention/kernels/params.h"
#include "attention/kernels/teams.cuh"
#include "device/view.cuh"
#include "mask/kernels/range.h"
#include "mask/kernels/sequences.cuh"

namespace sparsetile::attn {

ST_DEVICE const Cut& cut_for(const Tiling& tiling, int queries) {
  const u32 bound = tiling.single.tiles(queries) + (tiling.prefers_packed ? 1 : 0);
  return tiling.packed.tiles(queries) < bound ? tiling.packed : tiling.single;
}

/// Of a sequence, for each key head.
ST_DEVICE u32 count_tiles(const Tiling& tiling, int queries) {
  return mask::least(tiling.packed.tiles(queries), tiling.single.tiles(queries));
}

template <class Team>
class Runs {
 public:
  /// `memory` has room for two numbers a run.
  ST_DEVICE Runs(const Tiling& tiling, i32* memory)
      : tiling_(tiling), count_(tiling.batch.count + kExtraRuns), rows_(memory) {}

  /// The whole team calls it. Gives the number of tiles.
  ST_DEVICE int find(typename Team::Scratch& scratch) const {
    const mask::DeviceBatch& batch = tiling_.batch;
    for (int first = 0; first < count_; first += Team::kThreads) {
      const int run = first + ptx::thread_index();
      int row = run == 0 ? 0 : batch.queries;
      if (run > 0 && run < count_ - 1) {
        row = mask::read_clamped(batch.q_starts, run - 1, first == 0 ? 0 : rows_[first - 1], row);
      }
      row = Team::running_maximum(row, scratch);
      if (run < count_) rows_[run] = row;
      Team::meet();
    }
    int total = 0;
    for (int first = 0; first < count_; first += Team::kThreads) {
      const int run = first + ptx::thread_index();
      const u32 tiles = run < count_ - 1 ? count_tiles(tiling_, rows_[run + 1] - rows_[run]) : 0;
      const device::BlockSum sum = Team::sum(tiles, scratch);
      if (run < count_) first_tiles()[run] = total + static_cast<int>(sum.before);
      total += static_cast<int>(sum.total);
    }
    Team::meet();
    return total;
  }

  ST_DEVICE int first_tile(int run) const { return first_tiles()[run]; }

  ST_DEVICE int run_of(int tile) const {
    int low = 0;
    for (int high = count_ - 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_tile(middle) <= tile ? low : high) = middle;
    }
    return low;
  }

  /// A run of padding is a sequence without keys.
  ST_DEVICE mask::DeviceSequence sequence(int run) const {
    const int row = rows_[run];
    if (run == 0 || run == count_ - 2) return {row, rows_[run + 1] - row, 0, 0, 0};
    return mask::sequence_at(tiling_.batch, run - 1, row);
  }

 private:
  ST_DEVICE i32* first_tiles() const { return rows_ + count_; }

  const Tiling& tiling_;
  int count_;
  i32* rows_;  // each run's first, and then each run's first tile
};

}  // namespace sparsetile::attn
