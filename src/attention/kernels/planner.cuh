#pragma once

// The planner warp: draws items from the schedule, and queues a step for each tile of keys that
// the mask visits. Its lanes look at 32 tiles at a time.

#include "attention/kernels/block.cuh"
#include "device/ptx/grid.cuh"
#include "device/softmax.cuh"
#include "mask/kernels/range.h"

namespace sparsetile::attn {

template <class Block>
class Planner {
 public:
  ST_DEVICE explicit Planner(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void run() {
    // Every other role waits for a step before it touches global memory.
    ptx::wait_for_previous_kernel();
    Work::Counters& counters = *params_.work.counters;
    u32 item = ptx::block_index();
    while (item < counters.items) {
      walk(item);
      if (lane_index() == 0) item = ptx::block_count() + ptx::atomic_add(&counters.tickets, 1);
      item = uniform(item);
    }
    Block::queue().acquire(step_);
    if (lane_index() == 0) Block::entry(step_).flags = Step::kStop;
    Block::queue().publish(step_);
  }

 private:
  static constexpr int kItemWords = sizeof(Item) / sizeof(i32);
  static constexpr u64 kEveryWarp = 0x0101010101010101;

  /// What the block lists say of one tile of keys, in Step's form.
  struct Cover {
    u64 visited = 0;
    u64 full = 0;
    bool all_full = true;
  };

  ST_DEVICE static Item& planned() { return Block::control().planned; }

  ST_DEVICE void describe(u32 item) {
    const Work& work = params_.work;
    const u32 run = item / work.parts;
    tile_ = &work.tiles[run / work.heads];
    if (lane_index() == 0) {
      const QueryTile tile = *tile_;
      const int head = tile.head + run % work.heads;
      const int column = item % work.parts * Block::kWidth;
      planned() = {
          .out = offset_of(params_.out, tile.batch, tile.row, head, column),
          .lse = offset_of(params_.lse, tile.batch, tile.row, head),
          .sink = params_.sink.data == nullptr ? -infinity() : load_float(params_.sink, head),
          .sequence = tile.sequence,
          .batch = tile.batch,
          .position = tile.position,
          .row = tile.row,
          .rows = tile.rows,
          .key_row = tile.key_row,
          .head = head,
          .kv_head = head / params_.group_heads,
          .column = column};
    }
    ptx::sync_warp();
  }

  ST_DEVICE void walk(u32 item) {
    describe(item);
    flags_ = Step::kFirst;
    const int end = tile_->end_key;
    int first = tile_->first_key / Block::kKeys * Block::kKeys;
    while (first < end) {
      const int key = first + lane_index() * Block::kKeys;
      const Cover cover = key < end ? cover_of(key) : Cover{};
      const u32 visited = ptx::ballot(cover.visited != 0);
      for (u32 left = visited; left != 0; left &= left - 1) {
        queue_step(lane_index() == ptx::lowest_bit(left), key, end - key, cover);
      }
      first += kWarpThreads * Block::kKeys;
      if (visited == 0) first = skip_empty_words(first, end);
    }
    if (flags_ & Step::kFirst) queue_step(lane_index() == 0, 0, 0, {});
  }

  /// The tile's queries in a row of blocks.
  ST_DEVICE int block_rows() const {
    return clamp(1 << params_.visibility.blocks.row_shift, kWarpRows, kTileQueries);
  }

  /// A word of the bitmaps of one of the tile's queries. Blocks past the lists are masked.
  ST_DEVICE mask::BlockBits bits_at(int query, int word) const {
    const mask::Blocks& blocks = params_.visibility.blocks;
    const int row = (tile_->query + query) >> blocks.row_shift;
    if (row >= blocks.rows || word >= blocks.words) return {};
    return mask::bits_of(blocks, first_block_row(blocks, *tile_, planned().head) + row, word);
  }

  /// Crosses a gap in the lists with a word, and not a tile, for each lane.
  ST_DEVICE int skip_empty_words(int key, int end) const {
    const int word_keys = mask::kWordColumns << params_.visibility.blocks.column_shift;
    for (int word = key / word_keys; word * word_keys < end; word += kWarpThreads) {
      u32 visited = 0;
      ST_NO_UNROLL
      for (int query = 0; query < tile_->rows; query += block_rows()) {
        visited |= bits_at(query, word + lane_index()).visited;
      }
      const u32 lanes = ptx::ballot(visited != 0);
      if (lanes != 0) return mask::most(key, (word + ptx::lowest_bit(lanes)) * word_keys);
    }
    return end;
  }

  ST_DEVICE Cover cover_of(int key) const {
    const mask::Blocks& blocks = params_.visibility.blocks;
    if (blocks.bits == nullptr) {
      constexpr bool kFull = !Block::Functions::kHasMask;
      return {kEveryWarp, kFull ? kEveryWarp : 0, kFull};
    }
    Cover cover;
    const int column = key >> blocks.column_shift;
    const u32 columns = (2U << ((Block::kKeys - 1) >> blocks.column_shift)) - 1;
    const u64 warps = kEveryWarp >> (64 - block_rows() / kWarpRows * 8);
    ST_NO_UNROLL
    for (int query = 0; query < tile_->rows; query += block_rows()) {
      const mask::BlockBits bits = bits_at(query, column / 32);
      const u32 visited = bits.visited >> column % 32 & columns;
      const u32 full = Block::Functions::kHasMask ? bits.full >> column % 32 & visited : visited;
      cover.visited |= visited * warps << query / kWarpRows * 8;
      cover.full |= full * warps << query / kWarpRows * 8;
      cover.all_full = cover.all_full && full == columns;
    }
    return cover;
  }

  /// The whole warp calls it, and the arguments of the one lane that `writes` count.
  ST_DEVICE void queue_step(bool writes, int key, int keys_left, const Cover& cover) {
    Step& step = Block::entry(step_);
    Block::queue().acquire(step_);
    if (lane_index() < kItemWords) {
      reinterpret_cast<i32*>(&step.item)[lane_index()] =
          reinterpret_cast<const i32*>(&planned())[lane_index()];
    }
    if (writes) {
      const Visibility& visibility = params_.visibility;
      const int ahead = tile_->position + 1 - key;
      step.key = key;
      step.count = clamp(keys_left, 0, Block::kKeys);
      step.behind = clamp(ahead - visibility.window, -kTileQueries, Block::kKeys);
      step.ahead = visibility.causal ? clamp(ahead, -kTileQueries, Block::kKeys) : Block::kKeys;
      step.visited = cover.visited;
      step.full = cover.full;
      // Not from the clamped numbers: ptxas 13.0 gets `clamp(x, 0, n) == n` wrong.
      const bool inside = keys_left >= Block::kKeys &&
                          (!visibility.causal || ahead >= Block::kKeys) &&
                          ahead - visibility.window + kTileQueries <= 1;
      step.flags = flags_ | (cover.all_full ? 0 : Step::kBlocks) | (inside ? 0 : Step::kEdge);
    }
    Block::queue().publish(step_++);
    flags_ = 0;
  }

  const AttentionParams& params_;
  u32 step_ = 0;
  // Of the current item.
  const QueryTile* tile_ = nullptr;
  u32 flags_ = 0;
};

}  // namespace sparsetile::attn
