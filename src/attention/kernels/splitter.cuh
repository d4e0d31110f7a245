#pragma once

// Into how many splits the scheduler cuts each tile's keys. A section wants enough splits to fill
// its blocks some number of rounds, and each tile gets its share of them by its steps, rounded
// down. So they never exceed the room that the plan made, and the same call gets the same splits.
//
// A short call has one round, in which all splits run at once. More rounds even out the blocks'
// work, and pay as long as a split's steps far outweigh its results. With many, a quarter of the
// tiles is cut finer: the sort leaves those splits to the end, where they fill the gaps. That
// costs some microseconds, and is left out if the tiles fill their last round anyway.

#include "attention/kernels/runs.cuh"
#include "device/softmax.cuh"

namespace sparsetile::attn {

ST_DEVICE bool is_long(int steps) { return steps >= 2 * kLeastSplitSteps; }
/// In runs, so that the heads of a page are still read together.
ST_DEVICE bool is_filler(u32 index) { return index / 8 % 4 == 3; }

/// The steps of one thread's tiles.
class StepCounts {
 public:
  ST_DEVICE void add(u32 index, int steps) {
    all_ += mask::most(steps, 1);
    if (is_filler(index)) fillers_ += steps;
  }

  /// Leaves each warp's sums for the Splitter, which comes after a barrier.
  ST_DEVICE void post(float (&all)[kScheduleWarps], float (&fillers)[kScheduleWarps]) const {
    const float of_all = device::sum_over_lanes<1, device::kWarpThreads>(static_cast<float>(all_));
    const float of_fillers =
        device::sum_over_lanes<1, device::kWarpThreads>(static_cast<float>(fillers_));
    if (device::lane_index() != 0) return;
    all[ptx::thread_index() / device::kWarpThreads] = of_all;
    fillers[ptx::thread_index() / device::kWarpThreads] = of_fillers;
  }

 private:
  u64 all_ = 0;
  u64 fillers_ = 0;
};

class Splitter {
 public:
  /// Splits nothing.
  Splitter() = default;

  /// Whole warps call it. None of the `long_tiles` has more than `rows` rows.
  ST_DEVICE Splitter(const ScheduleParams& params, const float (&all)[kScheduleWarps],
                     const float (&fillers)[kScheduleWarps], u32 long_tiles, u32 rows)
      : most_(params.blocks) {
    const auto total = [](const float(&warps)[kScheduleWarps]) {
      return device::sum_over_lanes<1, device::kWarpThreads>(warps[device::lane_index()]);
    };
    const auto over = [](float a, float b) { return a * ptx::reciprocal(b); };
    const float steps = total(all);
    is_short_call_ = steps <= params.passing_steps;
    const float filler_steps = total(fillers);
    const auto split_rows = static_cast<float>(device::clamp<u32>(rows, 1, kMostTileRows));
    const float blocks =
        over(static_cast<float>(params.blocks), static_cast<float>(ptx::block_count()));
    const float room = mask::least(static_cast<float>(params.partials.splits),
                                   over(static_cast<float>(params.partials.rows), split_rows));
    float rounds = mask::least<float>(
        over(mask::least(over(steps, worthwhile_steps(split_rows)), room), blocks),
        kMostSplitRounds);
    const float whole_rounds = over(static_cast<float>(long_tiles), blocks);
    const auto begun_rounds = static_cast<float>(static_cast<int>(whole_rounds + 0.999F));
    if (rounds >= kRoundsForFillers && whole_rounds < kFullEnough * begun_rounds) {
      filler_weight_ = kFillerWeight;
    } else {
      rounds = static_cast<float>(device::clamp(static_cast<int>(rounds), 1, kMostEvenRounds));
    }
    splits_per_step_ = over(mask::least(rounds * blocks, room) * kShareMargin,
                            steps + static_cast<float>(filler_weight_ - 1) * filler_steps);
  }

  ST_DEVICE bool is_short_call() const { return is_short_call_; }

  ST_DEVICE int splits(u32 index, int steps) const {
    const int weight = is_filler(index) ? filler_weight_ * steps : steps;
    const int share = static_cast<int>(static_cast<float>(weight) * splits_per_step_);
    return mask::most(mask::least(mask::least(share, most_), steps / kLeastSplitSteps), 1);
  }

 private:
  static constexpr int kFillerWeight = 4;
  /// From here on, the other tiles' splits are no longer than a block's fair share.
  static constexpr float kRoundsForFillers = 3.5F;
  static constexpr int kMostEvenRounds = 4;
  static constexpr float kFullEnough = 0.9F;

  float splits_per_step_ = 0;
  int filler_weight_ = 1;
  int most_ = 1;
  bool is_short_call_ = false;
};

}  // namespace sparsetile::attn
