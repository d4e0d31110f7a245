#pragma once

// The planner: one warp that runs ahead of the others, so that they never wait for an index.

#include "device/ptx/copy.cuh"
#include "mla/kernels/block.cuh"
#include "mla/kernels/picks.cuh"

namespace sparsetile::mla {

template <class Block>
class Planner {
 public:
  ST_DEVICE explicit Planner(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void run() {
    const Work& work = params_.work;
    const u32 items = work.list == nullptr ? params_.tiling.items : work.counters->listed;
    for (u32 ticket = ptx::block_index(); ticket < items; ticket = next_ticket()) {
      const u32 index = work.list == nullptr ? items - 1 - ticket : work.list[ticket];
      plan_boundary(decode_item(params_.tiling, index), Step::kStart);
      if (params_.unions.rows != nullptr) {
        plan_union(index);
      } else if (params_.picks.indices.type == Scalar::kInt64) {
        plan_list<i64>();
      } else {
        plan_list<i32>();
      }
    }
    plan_boundary({}, 0);
  }

 private:
  ST_DEVICE u32 next_ticket() const {
    if (params_.work.counters == nullptr) return ~0U;
    u32 drawn = 0;
    if (lane_index() == 0) drawn = ptx::atomic_add(&params_.work.counters->tickets, 1);
    return ptx::block_count() + uniform(drawn);
  }

  ST_DEVICE Step& open_step() const {
    Block::queue().acquire(step_);
    return Block::entry(step_);
  }

  ST_DEVICE void close_step(u32 flags) {
    if (lane_index() == 0) {
      Block::entry(step_).flags = flags;
      Block::entry(step_).item = item_;
    }
    Block::queue().publish(step_++);
  }

  ST_DEVICE void plan_boundary(const Item& next, u32 start) {
    Step& step = open_step();
    if (lane_index() == 0) step.finished = item_;
    item_ = next;
    close_step(start | (step_ == 0 ? 0 : Step::kFinish));
  }

  /// Packs the present picks into full tiles, so that absent ones cost nothing wherever they stand.
  template <class Index>
  ST_DEVICE void plan_list() {
    constexpr int kInFlight = 32 / sizeof(Index);
    constexpr int kLineEntries = 128 / sizeof(Index);
    const PickList<Index> list(params_.picks, item_.batch, item_.query, item_.group);
    const int lane = lane_index();
    ST_NO_UNROLL
    for (int entry = lane * kLineEntries; entry < list.length();
         entry += kWarpThreads * kLineEntries) {
      ptx::prefetch(list.address(entry));
    }
    int filled = 0;
    open_step();
    for (int first = 0; first < list.length(); first += kInFlight * kWarpThreads) {
      i32 rows[kInFlight];
      list.read(rows, first + lane, kWarpThreads);
      ST_UNROLL
      for (int i = 0; i < kInFlight; ++i) filled = append(rows[i], filled);
    }
    if (filled > 0) close_short_tile(filled);
  }

  /// Adds the lanes' present rows to the open tile, and gives the number that it then holds.
  ST_DEVICE int append(i32 row, int filled) {
    const u32 present = ptx::ballot(row >= 0);
    const int slot = filled + ptx::count_bits(present & ((1U << lane_index()) - 1));
    if (row >= 0 && slot < kTileKeys) Block::entry(step_).rows[slot] = row;
    filled += ptx::count_bits(present);
    if (filled < kTileKeys) return filled;
    close_step(Step::kKeys);
    Step& next = open_step();
    if (row >= 0 && slot >= kTileKeys) next.rows[slot - kTileKeys] = row;
    return filled - kTileKeys;
  }

  ST_DEVICE void close_short_tile(int filled) {
    Step& step = Block::entry(step_);
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int slot = half * kWarpThreads + lane_index();
      if (slot >= filled) step.rows[slot] = -1;
      const u32 mask = ptx::ballot(slot < filled);
      if (lane_index() == 0) step.masks[0][half] = mask;
    }
    close_step(Step::kKeys | Step::kMasked);
  }

  ST_DEVICE void plan_union(u32 index) {
    const Unions& unions = params_.unions;
    const int lane = lane_index();
    const int query = lane / 2;
    const bool has_query = query < params_.tiling.tile_queries;
    const i32* rows = unions.rows + i64{index} * unions.capacity + lane;
    const i64 mask_row = i64{index} * params_.tiling.tile_queries + (has_query ? query : 0);
    const u32* masks = unions.masks + mask_row * (unions.capacity / 32) + lane % 2;
    const int size = unions.sizes[index];
    ST_NO_UNROLL
    for (int first = 0; first < size; first += kTileKeys) {
      const i32 low = rows[first];
      const i32 high = rows[first + kWarpThreads];
      const u32 mask = masks[first / 32];
      Step& step = open_step();
      step.rows[lane] = low;
      step.rows[kWarpThreads + lane] = high;
      step.masks[query][lane % 2] = mask;
      close_step(Step::kKeys | (ptx::ballot(mask != ~0U) != 0 ? Step::kMasked : 0));
    }
  }

  const AttentionParams& params_;
  u32 step_ = 0;
  Item item_ = {};
};

}  // namespace sparsetile::mla
