#pragma once

// A call of few tiles gives each block at most one item, and is so short that every launch counts.
// Each block then works the whole schedule out for itself, a tile to a thread.

#include "attention/kernels/block.cuh"
#include "attention/kernels/tiler.cuh"

namespace sparsetile::attn {

struct RoundScratch {
  // Each thread's own. The producers have too few registers for them.
  QueryTile tiles[kProducerThreads];
  Job jobs[kProducerThreads];
  ProducerTeam::Scratch warps;
  i32 runs[2 * (kProducerThreads + kExtraRuns)];
};

/// One job, and a share of the `spare` ones by its steps. It is rounded down.
ST_DEVICE u32 count_splits(int steps, u32 all_steps, u32 spare) {
  const float share = static_cast<float>(steps) * static_cast<float>(spare) * kShareMargin *
                      ptx::reciprocal(static_cast<float>(mask::most(all_steps, 1U)));
  return mask::most(mask::least(1 + static_cast<int>(share), steps / kLeastSplitSteps), 1);
}

/// Sets the planner's job, which has no splits if there is none. All producer warps call it first.
template <class Block>
ST_DEVICE void schedule_one_round(const AttentionParams& params) {
  const Work& work = params.work;
  Control& control = Block::control();
  // The rings are still free.
  auto& scratch = *reinterpret_cast<RoundScratch*>(Block::at(0));
  const u32 index = ptx::thread_index();
  if (index == 0) control.job.splits = 0;
  const Tiler<ProducerTeam> tiler(params.tiling, params.visibility, 0, params.streams, scratch.runs,
                                  scratch.warps);
  const bool exists = index < tiler.count();
  QueryTile& tile = scratch.tiles[index];
  tile = {};
  if (exists) tile = tiler.describe(index);
  ptx::sync_warp();
  const bool is_joined = params.partials.splits != 0;
  const u32 steps = ProducerTeam::sum(tile.steps, scratch.warps).total;
  const u32 spare = is_joined ? params.one_round.jobs - tiler.count() : 0;
  const u32 splits = exists ? count_splits(tile.steps, steps, spare) : 0;
  const u32 first_job = ProducerTeam::sum(splits, scratch.warps).before;
  const u32 split = work.parts.divide(ptx::block_index()) - first_job;
  const bool passes_through =
      static_cast<float>(steps) <= params.passing_steps && tile.readers == 1;
  Job& job = scratch.jobs[index];
  job = {index, static_cast<i32>(first_job) * params.one_round.tile_rows, static_cast<u16>(split),
         static_cast<u16>(splits), passes_through ? 1U : 0U};
  ptx::sync_warp();
  if (split < splits) {
    control.job = job;
    control.tile = tile;
    control.planned.column = work.parts.remainder(ptx::block_index()) * Block::kWidth;
  }
  // For the join. The last block is most often idle.
  if (is_joined && ptx::block_index() == ptx::block_count() - 1 && index < work.plane_tiles) {
    work.jobs[index] = job;
    work.store_tile(index, tile);
  }
  ptx::fence_async_proxy();
  ptx::sync_warp();
  ProducerTeam::meet();
}

}  // namespace sparsetile::attn
