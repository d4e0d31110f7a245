#pragma once

// The planner: one warp that runs ahead of the others, so that they never wait for an index.

#include "mla/kernels/spans.cuh"
#include "mla/kernels/steps.cuh"

namespace sparsetile::mla {

template <class Block>
class Planner {
 public:
  ST_DEVICE explicit Planner(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void run() {
    // The other roles touch global memory only for steps that this warp has planned.
    ptx::wait_for_previous_kernel();
    ptx::admit_next_kernel();
    for (u32 cursor = first_cursor(); take(cursor); cursor = next_cursor()) {
      const Place place = place_of<kWarpThreads>(params_.sequences, params_.tiling, notes().item);
      if (params_.unions.rows != nullptr) {
        plan_union(place.sequence);
      } else if (params_.picks[0].kv_lengths.data != nullptr) {
        plan_dense(place);
      } else {
        if (lane_index() == 0) notes().place = place;
        ptx::sync_warp();
        ST_NO_UNROLL
        for (int source = 0; source < params_.sources; ++source) plan_list(source, notes().place);
      }
    }
    plan_boundary({}, 0);
  }

 private:
  static constexpr i32 kMaxCost = 1 << 30;

  /// The current item is kept in shared memory, since this warp has few registers.
  ST_DEVICE static Assignment& notes() { return Block::schedule().assignment; }

  // A cursor is a unit of the block's span, or else a ticket.
  ST_DEVICE bool has_spans() const { return params_.spans.teams != 0; }
  ST_DEVICE int team() const {
    return static_cast<int>(params_.tiling.by_head_blocks.divide(ptx::block_index()));
  }

  ST_DEVICE u32 first_cursor() const {
    return has_spans() ? span_owner(params_.spans, team()) : ptx::block_index();
  }

  ST_DEVICE u32 next_cursor() const {
    if (has_spans()) return params_.tiling.by_head_blocks.divide(notes().index) + 1;
    if (params_.work.counters == nullptr) return ~0U;
    u32 drawn = 0;
    if (lane_index() == 0) drawn = ptx::atomic_add(&params_.work.counters->tickets, 1);
    return ptx::block_count() + uniform(drawn);
  }

  /// Begins the cursor's item, unless the block's work has ended.
  ST_DEVICE bool take(u32 cursor) {
    const Tiling& tiling = params_.tiling;
    Assignment next = {
        .item = {}, .index = 0, .partial = kWholeItem, .begin = 0, .end = kMaxCost, .place = {}};
    if (has_spans()) {
      const auto unit = static_cast<i32>(cursor);
      if (unit >= tiling.units) return false;
      const i32 length = span_length(params_.spans, tiling);
      const i32 start = unit_start(params_.spans, unit);
      const i32 cost = unit_start(params_.spans, unit + 1) - start;
      next.begin = clamp(team() * length - start, 0, cost);
      next.end = clamp((team() + 1) * length - start, 0, cost);
      if (next.begin == next.end) return false;
      if (next.end - next.begin < cost) {
        next.partial = partial_slot(ptx::block_index(), next.begin == 0);
      }
      next.index = (unit - team()) * tiling.head_blocks + ptx::block_index();
    } else {
      const Work& work = params_.work;
      const u32 items = work.list == nullptr ? tiling.items : work.counters->listed;
      if (cursor >= items) return false;
      next.index = work.list == nullptr ? static_cast<i32>(items - 1 - cursor) : work.list[cursor];
    }
    next.item = decode_item(tiling, next.index);
    plan_boundary(next, Step::kStart);
    return true;
  }

  ST_DEVICE Step& open_step() const {
    Block::queue().acquire(step_);
    return Block::entry(step_);
  }

  ST_DEVICE void close_step(u32 flags) {
    if (lane_index() == 0) {
      Block::entry(step_).flags = flags;
      Block::entry(step_).item = notes().item;
    }
    Block::queue().publish(step_++);
  }

  ST_DEVICE void plan_boundary(const Assignment& next, u32 flags) {
    Step& step = open_step();
    ptx::sync_warp();
    if (lane_index() == 0) {
      step.finished.item = notes().item;
      step.finished.partial = notes().partial;
      if (step_ != 0) flags |= step.finished.partial == kWholeItem ? Step::kFinish : Step::kSuspend;
      notes() = next;
    }
    close_step(flags);
  }

  /// Packs the present picks into full tiles, so that absent ones cost nothing wherever they stand.
  ST_DEVICE void plan_list(int source, const Place& place) {
    constexpr int kInFlight = 4;
    const Picks& picks = params_.picks[source];
    PickList list(picks, notes().item, visible_rows(picks, params_.sequences, place));
    int begin = 0;
    if (has_spans()) {
      // A part of an item takes the same share of the list, however long that turns out to be.
      const auto entry_at = [&, tiles = tiles_of(list.end())](i32 cost) {
        return static_cast<int>(params_.spans.unit_cost.divide(tiles * cost)) * kTileKeys;
      };
      begin = entry_at(notes().begin);
      list.end_at(entry_at(notes().end));
    }
    list.prefetch(begin);

    const u32 flags = Step::kKeys | (source == 0 ? 0 : Step::kExtra);
    int filled = 0;
    open_step();
    for (int first = begin; first < list.end(); first += kInFlight * kWarpThreads) {
      i32 rows[kInFlight];
      list.read<kWarpThreads>(rows, first + lane_index());
      to_slots(rows, picks, place.sequence);
      ST_UNROLL
      for (int i = 0; i < kInFlight; ++i) filled = append(rows[i], filled, flags);
    }
    if (filled > 0) close_short_tile(filled, flags);
  }

  /// Adds the lanes' present rows to the open tile, and gives the number that it then holds.
  ST_DEVICE int append(i32 row, int filled, u32 flags) {
    const u32 present = ptx::ballot(row >= 0);
    const int slot = filled + ptx::count_bits(present & ((1U << lane_index()) - 1));
    if (row >= 0 && slot < kTileKeys) Block::entry(step_).rows[slot] = row;
    filled += ptx::count_bits(present);
    if (filled < kTileKeys) return filled;
    close_step(flags);
    Step& next = open_step();
    if (row >= 0 && slot >= kTileKeys) next.rows[slot - kTileKeys] = row;
    return filled - kTileKeys;
  }

  ST_DEVICE void close_short_tile(int filled, u32 flags) {
    Step& step = Block::entry(step_);
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int slot = half * kWarpThreads + lane_index();
      if (slot >= filled) step.rows[slot] = -1;
      const u32 mask = ptx::ballot(slot < filled);
      if (lane_index() == 0) step.masks[0][half] = mask;
    }
    close_step(flags | Step::kMasked);
  }

  // In a tile that several queries share, a lane holds two rows and half of one query's mask.
  ST_DEVICE int lane_query() const {
    const int query = lane_index() / 2;
    return query < queries_in(params_.tiling, notes().item) ? query : 0;
  }

  ST_DEVICE void plan_shared_tile(i32 (&rows)[2], u32 mask, int sequence) {
    const int lane = lane_index();
    to_slots(rows, params_.picks[0], sequence);
    const u32 low = ptx::ballot(rows[0] >= 0);
    const u32 high = ptx::ballot(rows[1] >= 0);
    if ((low | high) == 0) return;
    mask &= lane % 2 == 0 ? low : high;
    Step& step = open_step();
    step.rows[lane] = rows[0];
    step.rows[kWarpThreads + lane] = rows[1];
    step.masks[lane / 2][lane % 2] = mask;
    close_step(Step::kKeys | (ptx::ballot(mask != ~0U) != 0 ? Step::kMasked : 0));
  }

  ST_DEVICE void plan_union(int sequence) {
    const Unions& unions = params_.unions;
    const i64 index = notes().index;
    const i64 mask_row = index * params_.tiling.tile_queries + lane_query();
    const u32* masks = unions.masks + mask_row * (unions.capacity / 32) + lane_index() % 2;
    const int size = unions.sizes[index];
    ST_NO_UNROLL
    for (int first = 0; first < size; first += kTileKeys) {
      i32 rows[2];
      with_union_rows(unions, index, [&](const auto* all_rows) {
        rows[0] = all_rows[first + lane_index()];
        rows[1] = all_rows[first + lane_index() + kWarpThreads];
      });
      plan_shared_tile(rows, masks[first / 32], sequence);
    }
  }

  ST_DEVICE void plan_dense(const Place& place) {
    const Picks& picks = params_.picks[0];
    const u32 tokens = visible_tokens(picks, place, queries_in(params_.tiling, notes().item) - 1);
    const i32 own_tokens =
        visible_tokens(picks, place, lane_query()) - lane_index() % 2 * kWarpThreads;
    const i32 tiles = tiles_of(static_cast<i32>(tokens));
    const i32 end = notes().end < tiles ? notes().end : tiles;
    ST_NO_UNROLL
    for (i32 tile = notes().begin; tile < end; ++tile) {
      i32 rows[2];
      ST_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 position = tile * kTileKeys + half * kWarpThreads + lane_index();
        rows[half] = position < tokens ? static_cast<i32>(position) : -1;
      }
      const auto seen = static_cast<int>(clamp<i64>(i64{own_tokens} - tile * kTileKeys, 0, 32));
      plan_shared_tile(rows, static_cast<u32>((u64{1} << seen) - 1), place.sequence);
    }
  }

  const AttentionParams& params_;
  u32 step_ = 0;
};

}  // namespace sparsetile::mla
