#pragma once

// Lists a call's query tiles in the order in which blocks will draw them. A stream is the keys and
// values of one head of one batch, and a section is a run of streams that fit L2 together. Each
// block takes a section, and sorts its tiles by their number of steps, longest first.
//
// This is the one place that reads starts, lengths and offsets, and it trusts none of them.

#include "attention/kernels/params.h"
#include "core/arithmetic.h"
#include "device/ptx/grid.cuh"
#include "device/view.cuh"
#include "device/warp.cuh"
#include "mask/kernels/sequences.cuh"

namespace sparsetile::attn {

class Section {
 public:
  ST_DEVICE explicit Section(const ScheduleParams& params)
      : params_(params),
        runs_(params.batch.count + kExtraRuns),
        tiles_(ceil_div(params.batch.queries, kTileQueries)) {
    if (ragged()) find_runs();
  }

  /// A counting sort, with a bucket a thread.
  ST_DEVICE void list_tiles() const {
    const int thread = ptx::thread_index();
    const i64 streams = (ragged() ? 1 : i64{params_.batch.count}) * params_.kv_heads;
    const int stream_tiles = tiles_ * (params_.group_heads / params_.work.heads);
    const int first = streams * ptx::block_index() / ptx::block_count() * stream_tiles;
    const int end = streams * (ptx::block_index() + 1) / ptx::block_count() * stream_tiles;
    if (thread == 0 && ptx::block_index() == ptx::block_count() - 1) {
      *params_.work.counters = {0, static_cast<u32>(end * params_.work.heads * params_.work.parts)};
    }

    u32* buckets = shared().buckets;
    buckets[thread] = 0;
    ptx::sync_block();
    // Most sections have no more tiles than threads, and then each is described only once.
    Entry entry{};
    for (int index = first + thread; index < end; index += kScheduleThreads) {
      entry = describe(index);
      ptx::atomic_add(&buckets[entry.bucket], 1);
    }
    ptx::sync_block();
    buckets[thread] = first + device::block_sum(buckets[thread], shared().warps).before;
    ptx::sync_block();
    for (int index = first + thread; index < end; index += kScheduleThreads) {
      if (end - first > kScheduleThreads) entry = describe(index);
      params_.work.tiles[ptx::atomic_add(&buckets[entry.bucket], 1)] = entry.tile;
    }
  }

 private:
  static constexpr int kWarps = kScheduleThreads / device::kWarpThreads;

  struct Shared {
    u32 buckets[kScheduleThreads];
    u32 warps[kWarps];
  };
  static_assert(sizeof(Shared) == kScheduleSharedBytes);

  struct Entry {
    QueryTile tile;
    int bucket;
  };

  ST_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
  ST_DEVICE bool ragged() const { return params_.batch.q_starts.data != nullptr; }
  // Run r holds sequence r - 1. These give each run's first row and first tile.
  ST_DEVICE i32* run_rows() const { return params_.runs + i64{2} * runs_ * ptx::block_index(); }
  ST_DEVICE i32* run_tiles() const { return run_rows() + runs_; }

  /// The largest value of this thread and those below it.
  ST_DEVICE static int running_maximum(int value) {
    int* values = reinterpret_cast<int*>(shared().buckets);
    const int thread = ptx::thread_index();
    for (int distance = 1; distance < kScheduleThreads; distance *= 2) {
      values[thread] = value;
      ptx::sync_block();
      if (thread >= distance && values[thread - distance] > value)
        value = values[thread - distance];
      ptx::sync_block();
    }
    return value;
  }

  /// Cuts the rows of q into runs that never overlap, whatever q_starts holds.
  ST_DEVICE void find_runs() {
    for (int first = 0; first < runs_; first += kScheduleThreads) {
      const int run = first + ptx::thread_index();
      int row = run == 0 ? 0 : params_.batch.queries;
      if (run > 0 && run < runs_ - 1) {
        row = mask::read_clamped(params_.batch.q_starts, run - 1,
                                 first == 0 ? 0 : run_rows()[first - 1], row);
      }
      row = running_maximum(row);
      if (run < runs_) run_rows()[run] = row;
      ptx::sync_block();
    }
    tiles_ = 0;
    for (int first = 0; first < runs_; first += kScheduleThreads) {
      const int run = first + ptx::thread_index();
      const int rows = run < runs_ - 1 ? run_rows()[run + 1] - run_rows()[run] : 0;
      const device::BlockSum sum = device::block_sum(ceil_div(rows, kTileQueries), shared().warps);
      if (run < runs_) run_tiles()[run] = tiles_ + static_cast<int>(sum.before);
      tiles_ += static_cast<int>(sum.total);
    }
  }

  ST_DEVICE int run_of(int tile) const {
    int low = 0;
    for (int high = runs_ - 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (run_tiles()[middle] <= tile ? low : high) = middle;
    }
    return low;
  }

  /// A run of padding is a sequence without keys.
  ST_DEVICE mask::DeviceSequence sequence_of(int run) const {
    const int row = run_rows()[run];
    if (run == 0 || run == runs_ - 2) return {row, run_rows()[run + 1] - row, 0, 0, 0};
    return mask::sequence_at(params_.batch, run - 1, row);
  }

  /// Tiles are numbered by stream, then by query, and last by run of heads.
  ST_DEVICE Entry describe(int index) const {
    const int head_runs = params_.group_heads / params_.work.heads;
    const int stream = index / head_runs / tiles_;
    int number = index / head_runs % tiles_;
    QueryTile tile{};
    tile.batch = stream / params_.kv_heads;
    tile.head = (stream % params_.kv_heads * head_runs + index % head_runs) * params_.work.heads;
    const int run = ragged() ? run_of(number) : tile.batch + 1;
    if (ragged()) number -= run_tiles()[run];
    const mask::DeviceSequence sequence =
        ragged() ? sequence_of(run) : mask::sequence_at(params_.batch, tile.batch, 0);
    tile.query = number * kTileQueries;
    tile.row = sequence.q_begin + tile.query;
    tile.rows = device::clamp(sequence.queries - tile.query, 0, kTileQueries);
    if (sequence.keys == 0) return {tile, kScheduleThreads - 1};

    tile.sequence = run - 1;
    tile.position = sequence.q_offset + tile.query;
    tile.key_row = sequence.kv_begin;
    const int steps = bound_keys(tile, sequence.keys);
    const int most = ceil_div(params_.batch.keys, params_.tile_keys);
    return {tile, kScheduleThreads - 1 - steps / (most / kScheduleThreads + 1)};
  }

  /// Sets the tile's range of keys, and estimates its steps.
  ST_DEVICE int bound_keys(QueryTile& tile, int keys) const {
    const Visibility& visibility = params_.visibility;
    const mask::Blocks& blocks = visibility.blocks;
    i64 first = device::clamp<i64>(tile.position + i64{1} - visibility.window, 0, keys);
    i64 end =
        visibility.causal ? device::clamp<i64>(tile.position + i64{tile.rows}, 0, keys) : keys;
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
    const int spanned = tile.end_key - tile.first_key / params_.tile_keys * params_.tile_keys;
    return ceil_div(static_cast<int>(device::clamp<i64>(visited, 0, spanned)), params_.tile_keys);
  }

  /// The span of all the tile's rows of blocks, with the count of the longest.
  ST_DEVICE mask::RowSpan joint_span(const QueryTile& tile) const {
    const mask::Blocks& blocks = params_.visibility.blocks;
    const i64 first_row = first_block_row(blocks, tile, tile.head);
    const int last = (tile.query + tile.rows - 1) >> blocks.row_shift;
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
  int runs_;
  int tiles_;  // of queries in a stream
};

ST_DEVICE void schedule(const ScheduleParams& params) {
  ptx::admit_next_kernel();
  Section(params).list_tiles();
}

}  // namespace sparsetile::attn
