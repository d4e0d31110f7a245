#pragma once

// Lists a call's query tiles in the order in which blocks will draw them. A stream is the keys and
// values of one head of one batch, and a section is a run of streams that fit L2 together. Each
// block takes a section, splits the keys of the tiles that would take too long, and sorts its tiles
// by their number of steps, longest first.
//
// This is the one place that reads starts, lengths and offsets, and it trusts none of them.

#include "attention/kernels/runs.cuh"
#include "core/arithmetic.h"
#include "device/ptx/grid.cuh"
#include "device/softmax.cuh"

namespace sparsetile::attn {

class Section {
 public:
  ST_DEVICE explicit Section(const ScheduleParams& params)
      : params_(params), runs_(params, memory_for_runs(params)) {
    shared().buckets[ptx::thread_index()] = 0;
    if (ptx::thread_index() == 0) shared().slots = shared().joins = shared().join_rows = 0;
    const u32 streams = (ragged() ? 1 : params.batch.count) * params.kv_heads;
    const u32 each = streams / ptx::block_count();
    const u32 longer = streams % ptx::block_count();
    const u32 section = ptx::block_index();
    first_stream_ = section * each + mask::least(section, longer);
    streams_ = section < longer ? each + 1 : each;
    stream_tiles_ = ragged() ? runs_.find(shared().warps)
                             : SequenceTiles::of(params, params.batch.queries).count;
    ptx::sync_block();
  }

  /// A counting sort, with a bucket a thread. The passes share a loop because this kernel's time
  /// goes into fetching its code.
  ST_DEVICE void list_tiles() const {
    enum Pass : u8 { kSumSteps, kCount, kPlace };
    u32* buckets = shared().buckets;
    const int thread = ptx::thread_index();
    const u32 entries = streams_ * stream_tiles_;
    const int first_pass = params_.partials.slots == 0 ? kCount : kSumSteps;
    Entry entry{};
    u64 own_steps = 0;
    float steps = 0;
    device::BlockSum sum{};
    ST_NO_UNROLL
    for (int pass = first_pass; pass <= kPlace; ++pass) {
      ST_NO_UNROLL
      for (u32 index = thread; index < entries; index += kScheduleThreads) {
        // Most sections have no more tiles than threads, and then each is described only once.
        if (pass == first_pass || entries > kScheduleThreads) entry = describe(index);
        if (pass == kSumSteps) {
          own_steps += mask::most(entry.steps, 1);
          continue;
        }
        const int splits = count_splits(entry, steps);
        const u32 place = ptx::atomic_add(&buckets[bucket_of(entry, splits)], splits);
        if (pass == kPlace) list(entry.tile, splits, place);
      }
      if (pass == kSumSteps) steps = sum_over_block(static_cast<float>(own_steps));
      ptx::sync_block();
      if (pass != kCount) continue;
      sum = device::block_sum(buckets[thread], shared().warps);
      buckets[thread] = sum.before;
      ptx::sync_block();
    }
    if (thread != 0) return;
    params_.work.sections[ptx::block_index()] = {sum.total, shared().joins, shared().join_rows};
    if (ptx::block_index() == 0) *params_.work.tickets = 0;
  }

 private:
  struct Shared {
    u32 buckets[kScheduleThreads];
    u32 warps[kScheduleWarps];
    u32 slots;
    u32 joins;
    u32 join_rows;
  };
  static_assert(sizeof(Shared) == kScheduleSharedBytes);

  struct Entry {
    QueryTile tile;
    int steps;
  };

  ST_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }
  ST_DEVICE bool ragged() const { return params_.batch.q_starts.data != nullptr; }

  ST_DEVICE static i32* memory_for_runs(const ScheduleParams& params) {
    if (params.runs == nullptr) return reinterpret_cast<i32*>(&shared() + 1);
    return params.runs + i64{2} * (params.batch.count + kExtraRuns) * ptx::block_index();
  }

  ST_DEVICE static float sum_over_block(float value) {
    float* warps = reinterpret_cast<float*>(shared().warps);
    const float in_warp = device::sum_over_lanes<1, device::kWarpThreads>(value);
    if (device::lane_index() == 0) warps[ptx::thread_index() / device::kWarpThreads] = in_warp;
    ptx::sync_block();
    return device::sum_over_lanes<1, device::kWarpThreads>(warps[device::lane_index()]);
  }

  /// Each tile gets its share, rounded down, of the splits that fill the card a few times over. A
  /// short call gets one round, in which all splits run at once. More rounds even out the blocks'
  /// work, and pay as long as a split's steps far outweigh its results.
  ST_DEVICE int count_splits(const Entry& entry, float section_steps) const {
    if (params_.partials.slots == 0) return 1;
    const float blocks = static_cast<float>(params_.blocks) *
                         ptx::reciprocal(static_cast<float>(ptx::block_count()));
    const float worthwhile_steps = 8 + static_cast<float>(entry.tile.rows()) / 4;
    const int rounds = static_cast<int>(mask::least<float>(
        section_steps * ptx::reciprocal(blocks * worthwhile_steps), kScheduleThreads));
    const float slots = mask::least(static_cast<float>(mask::most(rounds, 1)) * blocks,
                                    static_cast<float>(params_.partials.slots));
    // Upward of the rounding errors, yet too little to make a section's splits exceed its slots.
    constexpr float kMargin = 1.00001F;
    const int share = static_cast<int>(static_cast<float>(entry.steps) * slots * kMargin *
                                       ptx::reciprocal(section_steps));
    return mask::most(
        mask::least(mask::least(share, params_.blocks), entry.steps / kLeastSplitSteps), 1);
  }

  /// Short tiles have a bucket for each length, and long ones share the rest.
  ST_DEVICE static int bucket_of(const Entry& entry, int splits) {
    constexpr int kExact = kScheduleThreads / 2;
    const int steps = ceil_div<u32>(entry.steps, splits);
    // The bits of a float grow as its logarithm: 32 buckets for each doubling.
    const u32 doublings =
        ptx::float_to_bits(static_cast<float>(steps)) - ptx::float_to_bits(kExact);
    return kScheduleThreads - 1 -
           (steps < kExact ? steps : kExact + static_cast<int>(doublings >> 18));
  }

  ST_DEVICE void list(QueryTile tile, int splits, u32 place) const {
    const Partials& partials = params_.partials;
    const int section = ptx::block_index();
    tile.splits = static_cast<u16>(splits);
    if (splits > 1) {
      tile.slot = section * partials.slots + ptx::atomic_add(&shared().slots, splits);
      partials.joins[section * (partials.slots / 2) + ptx::atomic_add(&shared().joins, 1)] = tile;
      ptx::atomic_or(&shared().join_rows, tile.rows());
    }
    QueryTile* listed = params_.work.tiles + i64{section} * params_.work.capacity + place;
    ST_NO_UNROLL
    for (; tile.split < splits; ++tile.split) listed[tile.split] = tile;
  }

  /// A stream's tiles are numbered by query, and then by head. Ragged streams take turns, so that
  /// the heads of a page are read at about the same time.
  ST_DEVICE Entry describe(u32 index) const {
    const u32 stream = first_stream_ + (ragged() ? index % streams_ : index / stream_tiles_);
    u32 number = ragged() ? index / streams_ : index % stream_tiles_;
    QueryTile tile{};
    tile.batch = stream / params_.kv_heads;
    const int run = ragged() ? runs_.run_of(number) : tile.batch + 1;
    if (ragged()) number -= runs_.first_tile(run);
    const mask::DeviceSequence sequence =
        ragged() ? runs_.sequence(run) : mask::sequence_at(params_.batch, tile.batch, 0);
    const SequenceTiles tiles = SequenceTiles::of(params_, sequence.queries);
    const u32 head_runs = static_cast<u32>(params_.group_heads) / tiles.packing.heads;
    tile.packing = tiles.packing;
    tile.alone = tiles.count == 1;
    tile.head = (stream % params_.kv_heads * head_runs + number % head_runs) * tile.packing.heads;
    tile.query = number / head_runs * tile.packing.queries;
    tile.row = sequence.q_begin + tile.query;
    tile.queries = mask::least<int>(sequence.queries - tile.query, tile.packing.queries);
    if (sequence.keys == 0) return {tile, 0};

    tile.sequence = run - 1;
    tile.position = sequence.q_offset + tile.query;
    tile.key_row = sequence.kv_begin;
    tile.past = sequence.keys - sequence.queries;
    const int steps = bound_keys(tile, sequence.keys);
    return {tile, steps};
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
    const int spanned = tile.end_key - tile.first_key / params_.tile_keys * params_.tile_keys;
    return ceil_div(static_cast<int>(device::clamp<i64>(visited, 0, spanned)), params_.tile_keys);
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
};

ST_DEVICE void schedule(const ScheduleParams& params) {
  ptx::admit_next_kernel();
  Section(params).list_tiles();
}

}  // namespace sparsetile::attn
