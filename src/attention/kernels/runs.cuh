#pragma once

// Cuts the rows of a flat q into runs that never overlap, whatever q_starts holds, and numbers
// their tiles. Run r holds sequence r - 1; the first and the last are padding.

#include "attention/kernels/params.h"
#include "device/view.cuh"
#include "device/warp.cuh"
#include "mask/kernels/range.h"
#include "mask/kernels/sequences.cuh"

namespace sparsetile::attn {

inline constexpr int kScheduleWarps = kScheduleThreads / device::kWarpThreads;

ST_DEVICE const Cut& cut_for(const ScheduleParams& params, int queries) {
  const u32 bound = params.single.tiles(queries) + (params.prefers_packed ? 1 : 0);
  return params.packed.tiles(queries) < bound ? params.packed : params.single;
}

/// Of a sequence, for each key head.
ST_DEVICE u32 count_tiles(const ScheduleParams& params, int queries) {
  return mask::least(params.packed.tiles(queries), params.single.tiles(queries));
}

class Runs {
 public:
  /// `memory` has room for two numbers a run.
  ST_DEVICE Runs(const ScheduleParams& params, i32* memory)
      : params_(params), count_(params.batch.count + kExtraRuns), rows_(memory) {}

  /// The whole block calls it. Gives the number of tiles.
  ST_DEVICE int find(u32 (&scratch)[kScheduleWarps]) const {
    const mask::DeviceBatch& batch = params_.batch;
    for (int first = 0; first < count_; first += kScheduleThreads) {
      const int run = first + ptx::thread_index();
      int row = run == 0 ? 0 : batch.queries;
      if (run > 0 && run < count_ - 1) {
        row = mask::read_clamped(batch.q_starts, run - 1, first == 0 ? 0 : rows_[first - 1], row);
      }
      row = running_maximum(row, scratch);
      if (run < count_) rows_[run] = row;
      ptx::sync_block();
    }
    int total = 0;
    for (int first = 0; first < count_; first += kScheduleThreads) {
      const int run = first + ptx::thread_index();
      const u32 tiles = run < count_ - 1 ? count_tiles(params_, rows_[run + 1] - rows_[run]) : 0;
      const device::BlockSum sum = device::block_sum(tiles, scratch);
      if (run < count_) first_tiles()[run] = total + static_cast<int>(sum.before);
      total += static_cast<int>(sum.total);
    }
    ptx::sync_block();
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
    return mask::sequence_at(params_.batch, run - 1, row);
  }

 private:
  ST_DEVICE i32* first_tiles() const { return rows_ + count_; }

  ST_DEVICE static int running_maximum_in_warp(int value) {
    ST_UNROLL
    for (int distance = 1; distance < device::kWarpThreads; distance *= 2) {
      value =
          mask::most(value, ptx::shuffle(value, mask::most(device::lane_index() - distance, 0)));
    }
    return value;
  }

  /// The largest value of this thread and those below it.
  ST_DEVICE static int running_maximum(int value, u32 (&scratch)[kScheduleWarps]) {
    const int lane = device::lane_index();
    const int warp = device::warp_index();
    value = running_maximum_in_warp(value);
    if (lane == device::kWarpThreads - 1) scratch[warp] = value;
    ptx::sync_block();
    const int below = running_maximum_in_warp(lane < warp ? static_cast<int>(scratch[lane]) : 0);
    return mask::most(value, ptx::shuffle(below, device::kWarpThreads - 1));
  }

  const ScheduleParams& params_;
  int count_;
  i32* rows_;  // each run's first, and then each run's first tile
};

}  // namespace sparsetile::attn
