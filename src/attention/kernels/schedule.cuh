#pragma once

// Lists a call's query tiles in the order in which blocks will draw them. A stream is the keys and
// values of one head of one batch, and a section is a run of streams that fit L2 together. Each
// block takes a section, splits the keys of the tiles that would take too long, and sorts its tiles
// by their number of steps, longest first.
//
// This is the one place that reads starts, lengths and offsets, and it trusts none of them.

#include "attention/kernels/runs.cuh"
#include "attention/kernels/splitter.cuh"
#include "core/arithmetic.h"
#include "device/ptx/copy.cuh"
#include "device/ptx/grid.cuh"

namespace sparsetile::attn {

class Section {
 public:
  ST_DEVICE explicit Section(const ScheduleParams& params)
      : params_(params), runs_(params, memory_for_runs(params)) {
    shared().buckets[ptx::thread_index()] = 0;
    if (ptx::thread_index() == 0) {
      shared().partial_rows = shared().joins = shared().long_tiles = shared().long_rows = 0;
    }
    const u32 section = ptx::block_index();
    first_stream_ = section * params.section_streams + mask::least(section, params.longer_sections);
    streams_ = params.section_streams + (section < params.longer_sections ? 1 : 0);
    stream_tiles_ =
        ragged() ? runs_.find(shared().warps) : count_tiles(params, params.batch.queries);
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
      list({first_tile() + index, 0, 0, static_cast<u16>(splits), passes_through ? 1U : 0U},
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
  ST_DEVICE bool ragged() const { return params_.batch.q_starts.data != nullptr; }

  ST_DEVICE static i32* memory_for_runs(const ScheduleParams& params) {
    if (params.runs == nullptr) return reinterpret_cast<i32*>(&shared() + 1);
    return params.runs + i64{2} * (params.batch.count + kExtraRuns) * ptx::block_index();
  }

  ST_DEVICE u32 first_tile() const { return first_stream_ * stream_tiles_; }

  /// Stores the section's tiles, and weighs them.
  ST_DEVICE Splitter describe_tiles() {
    const bool splits = params_.partials.splits != 0;
    StepCounts counts;
    ST_NO_UNROLL
    for (u32 index = ptx::thread_index(); index < streams_ * stream_tiles_;
         index += kScheduleThreads) {
      last_ = describe(index);
      params_.work.store_tile(first_tile() + index, last_);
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
    const u32 tiles = streams_ * stream_tiles_;
    ST_NO_UNROLL
    for (u32 index = ptx::thread_index(); index < tiles; index += kScheduleThreads) {
      const QueryTile tile =
          index + kScheduleThreads >= tiles ? last_ : params_.work.load_tile(first_tile() + index);
      visit(index, tile, splitter.splits(index, tile.steps));
    }
    ptx::sync_block();
  }

  /// Short tiles have a bucket for each length, and long ones share the rest.
  ST_DEVICE static int bucket_of(const QueryTile& tile, int splits) {
    constexpr int kExact = kScheduleThreads / 2;
    const int steps = ceil_div<u32>(tile.steps, splits);
    // The bits of a float grow as its logarithm: 32 buckets for each doubling.
    const u32 doublings =
        ptx::float_to_bits(static_cast<float>(steps)) - ptx::float_to_bits(kExact);
    return kScheduleThreads - 1 -
           (steps < kExact ? steps : kExact + static_cast<int>(doublings >> 18));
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

  /// A stream's tiles are numbered by query, and then by head. Ragged streams take turns, so that
  /// the heads of a page are read at about the same time.
  ST_DEVICE QueryTile describe(u32 index) const {
    const u32 inner = ragged() ? streams_ : stream_tiles_;
    const u32 stream = first_stream_ + (ragged() ? index % inner : index / inner);
    u32 number = ragged() ? index / inner : index % inner;
    QueryTile tile{};
    tile.batch = params_.kv_heads.divide(stream);
    const int run = ragged() ? runs_.run_of(number) : tile.batch + 1;
    if (ragged()) number -= runs_.first_tile(run);
    const mask::DeviceSequence sequence =
        ragged() ? runs_.sequence(run) : mask::sequence_at(params_.batch, tile.batch, 0);
    const Cut& cut = cut_for(params_, sequence.queries);
    tile.packing = cut.packing;
    tile.readers = cut.tiles(sequence.queries);
    tile.kv_head = params_.kv_heads.remainder(stream);
    tile.head =
        (tile.kv_head * cut.head_runs.value + cut.head_runs.remainder(number)) * tile.packing.heads;
    tile.query = cut.head_runs.divide(number) * tile.packing.queries;
    tile.row = sequence.q_begin + tile.query;
    tile.queries = mask::least<int>(sequence.queries - tile.query, tile.packing.queries);
    if (sequence.keys == 0) return tile;

    tile.sequence = run - 1;
    tile.position = sequence.q_offset + tile.query;
    tile.key_row = sequence.kv_begin;
    tile.past = sequence.keys - sequence.queries;
    tile.steps = bound_keys(tile, sequence.keys);
    return tile;
  }

  /// Sets the tile's range of keys, and estimates its steps.
  ST_DEVICE int bound_keys(QueryTile& tile, int keys) const {
    const Visibility& visibility = params_.visibility;
    const mask::Blocks& blocks = visibility.blocks;
    i64 first = device::clamp<i64>(tile.position + i64{1} - visibility.window, 0, keys);
    i64 end =
        visibility.causal ? device::clamp<i64>(tile.position + i64{tile.queries}, 0, keys) : keys;
    i64 visited = keys;
    if (blocks.bits != nullptr) {
      const mask::RowSpan span = joint_span(tile);
      first = device::clamp<i64>(i64{span.first} << blocks.column_shift, first, keys);
      end = device::clamp<i64>(i64{span.end} << blocks.column_shift, 0, end);
      visited = i64{span.count} << blocks.column_shift;
    }
    if (first >= end) return 0;
    tile.first_key = static_cast<int>(first);
    tile.end_key = static_cast<int>(end);
    const int shift = params_.step_shift;
    const int spanned = tile.end_key - (tile.first_key >> shift << shift);
    return ((static_cast<int>(device::clamp<i64>(visited, 0, spanned)) - 1) >> shift) + 1;
  }

  /// The span of all the tile's rows of blocks, with the count of the longest.
  ST_DEVICE mask::RowSpan joint_span(const QueryTile& tile) const {
    const mask::Blocks& blocks = params_.visibility.blocks;
    const i64 first_row = first_block_row(blocks, tile);
    const int last = (tile.query + tile.queries - 1) >> blocks.row_shift;
    mask::RowSpan joint{};
    for (int row = tile.query >> blocks.row_shift; row <= last && row < blocks.rows; ++row) {
      const mask::RowSpan span = mask::span_of(blocks, first_row + row);
      if (span.count == 0) continue;
      if (joint.count == 0 || span.first < joint.first) joint.first = span.first;
      if (span.end > joint.end) joint.end = span.end;
      if (span.count > joint.count) joint.count = span.count;
    }
    return joint;
  }

  const ScheduleParams& params_;
  Runs runs_;
  u32 first_stream_;
  u32 streams_;
  u32 stream_tiles_;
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
  prefetch_lengths(params.batch);
  Section(params).list_jobs();
}

}  // namespace sparsetile::attn
