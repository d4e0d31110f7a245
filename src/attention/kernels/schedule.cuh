#pragma once

// Lists a call's query tiles in the order in which blocks will draw them. A section is a run of
// streams that fit L2 together. Each block takes a section, splits the keys of the tiles that would
// take too long, and sorts its tiles by their number of steps, longest first.

#include "attention/kernels/splitter.cuh"
#include "attention/kernels/tiler.cuh"
#include "core/arithmetic.h"
#include "device/ptx/copy.cuh"
#include "device/ptx/grid.cuh"

namespace sparsetile::attn {

class Section {
 public:
  ST_DEVICE explicit Section(const ScheduleParams& params)
      : params_(params), tiler_(tiler_of(params)) {
    shared().buckets[ptx::thread_index()] = 0;
    if (ptx::thread_index() == 0) {
      shared().partial_rows = shared().joins = shared().long_tiles = shared().long_rows = 0;
    }
    ptx::sync_block();
  }

  /// A counting sort, with a bucket a thread.
  ST_DEVICE void list_jobs() {
    u32* buckets = shared().buckets;
    const int thread = ptx::thread_index();
    const Splitter splitter = describe_tiles();
    for_each_tile(splitter, [&](u32 /*index*/, const QueryTile& tile, int splits) {
      ptx::atomic_add(&buckets[bucket_of(tile, splits)], splits);
    });
    const device::BlockSum sum = device::block_sum(buckets[thread], shared().warps);
    buckets[thread] = sum.before;
    ptx::sync_block();
    for_each_tile(splitter, [&](u32 index, const QueryTile& tile, int splits) {
      const bool passes_through = splitter.is_short_call() && tile.readers == 1;
      list({tiler_.first() + index, 0, 0, static_cast<u16>(splits), passes_through ? 1U : 0U},
           tile.rows(), ptx::atomic_add(&buckets[bucket_of(tile, splits)], splits));
    });
    if (thread != 0) return;
    params_.work.sections[ptx::block_index()] = {sum.total, shared().joins, shared().long_rows};
    if (ptx::block_index() == 0) *params_.work.tickets = 0;
  }

 private:
  struct Shared {
    u32 buckets[kScheduleThreads];
    u32 warps[kScheduleWarps];
    float steps[kScheduleWarps];
    float filler_steps[kScheduleWarps];
    u32 partial_rows;
    u32 joins;
    u32 long_tiles;
    u32 long_rows;  // the bits of the rows of all tiles that are long enough to split
  };
  static_assert(sizeof(Shared) == kScheduleSharedBytes);

  ST_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

  ST_DEVICE static i32* memory_for_runs(const ScheduleParams& params) {
    if (params.runs == nullptr) return reinterpret_cast<i32*>(&shared() + 1);
    return params.runs + i64{2} * (params.tiling.batch.count + kExtraRuns) * ptx::block_index();
  }

  ST_DEVICE static Tiler<SchedulerTeam> tiler_of(const ScheduleParams& params) {
    const u32 section = ptx::block_index();
    return {params.tiling,
            params.visibility,
            section * params.section_streams + mask::least(section, params.longer_sections),
            params.section_streams + (section < params.longer_sections ? 1 : 0),
            memory_for_runs(params),
            shared().warps};
  }

  /// Stores the section's tiles, and weighs them.
  ST_DEVICE Splitter describe_tiles() {
    const bool splits = params_.partials.splits != 0;
    StepCounts counts;
    ST_NO_UNROLL
    for (u32 index = ptx::thread_index(); index < tiler_.count(); index += kScheduleThreads) {
      last_ = tiler_.describe(index);
      params_.work.store_tile(tiler_.first() + index, last_);
      counts.add(index, last_.steps);
      if (splits && is_long(last_.steps)) {
        ptx::atomic_add(&shared().long_tiles, 1);
        ptx::atomic_or(&shared().long_rows, last_.rows());
      }
    }
    if (!splits) return {};
    counts.post(shared().steps, shared().filler_steps);
    ptx::sync_block();
    return {params_, shared().steps, shared().filler_steps, shared().long_tiles,
            shared().long_rows};
  }

  /// Calls `visit(index, tile, splits)` for this thread's tiles, and waits for the block.
  template <class Visit>
  ST_DEVICE void for_each_tile(const Splitter& splitter, Visit visit) const {
    const u32 tiles = tiler_.count();
    ST_NO_UNROLL
    for (u32 index = ptx::thread_index(); index < tiles; index += kScheduleThreads) {
      const QueryTile tile = index + kScheduleThreads >= tiles
                                 ? last_
                                 : params_.work.load_tile(tiler_.first() + index);
      visit(index, tile, splitter.splits(index, tile.steps));
    }
    ptx::sync_block();
  }

  /// Short tiles have a bucket for each length, and long ones share the rest. A head start counts
  /// as a step, so that its keys are read while L2 still has them.
  ST_DEVICE int bucket_of(const QueryTile& tile, int splits) const {
    constexpr int kExact = kScheduleThreads / 2;
    const int steps = ceil_div<u32>(tile.steps, splits);
    const int bonus = tile.sequence < params_.head_start_sequences ? 1 : 0;
    // The bits of a float grow as its logarithm: 32 buckets for each doubling.
    const u32 doublings =
        ptx::float_to_bits(static_cast<float>(steps)) - ptx::float_to_bits(kExact);
    return kScheduleThreads - 1 -
           (steps < kExact ? steps + bonus : kExact + static_cast<int>(doublings >> 18));
  }

  ST_DEVICE void list(Job job, int rows, u32 place) const {
    const Partials& partials = params_.partials;
    const int section = ptx::block_index();
    if (job.splits > 1) {
      job.partial_row =
          section * partials.rows + ptx::atomic_add(&shared().partial_rows, job.splits * rows);
      partials.joins[section * (partials.splits / 2) + ptx::atomic_add(&shared().joins, 1)] = job;
    }
    Job* listed = params_.work.jobs + i64{section} * params_.work.capacity + place;
    ST_NO_UNROLL
    for (; job.split < job.splits; ++job.split) listed[job.split] = job;
  }

  const ScheduleParams& params_;
  Tiler<SchedulerTeam> tiler_;
  QueryTile last_{};  // of this thread's tiles, and most often the only one
};

/// The lengths come from memory while the code before their first use does.
ST_DEVICE void prefetch_lengths(const mask::DeviceBatch& batch) {
  const device::View<1>& lengths = batch.kv_lengths;
  if (lengths.data == nullptr || ptx::thread_index() >= batch.count) return;
  const int words = lengths.type == device::Scalar::kInt64 ? 2 : 1;
  ptx::prefetch(device::address_of<const i32>(lengths, ptx::thread_index() * words));
}

ST_DEVICE void schedule(const ScheduleParams& params) {
  ptx::admit_next_kernel();
  prefetch_lengths(params.tiling.batch);
  Section(params).list_jobs();
}

}  // namespace sparsetile::attn
