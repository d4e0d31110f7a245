#pragma once

// The planner warp: draws items from the schedule, and queues a step for each tile of keys that
// the mask visits. Its lanes look at 32 tiles at a time.

#include "attention/kernels/block.cuh"
#include "attention/kernels/pages.cuh"
#include "device/ptx/grid.cuh"
#include "mask/kernels/range.h"

namespace sparsetile::attn {

template <class Block>
class Planner {
 public:
  ST_DEVICE explicit Planner(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void run() {
    // Every other role waits for a step before it reads what the scheduler wrote.
    ptx::wait_for_previous_kernel();
    ptx::admit_next_kernel();
    for (bool first = true; draw(first); first = false) walk_slices();
    Block::queue().acquire(step_);
    if (lane_index() == 0) Block::entry(step_).flags = Step::kStop;
    Block::queue().publish(step_);
  }

 private:
  static constexpr int kItemWords = sizeof(Item) / sizeof(i32);
  static_assert(kItemWords <= kWarpThreads);
  static constexpr u64 kEveryStrip = 0x0101010101010101;

  /// What the block lists say of one tile of keys, in Step's form.
  struct Cover {
    u64 visited = 0;
    u64 full = 0;
    bool all_full = true;
  };

  ST_DEVICE static const Job& job() { return Block::control().job; }
  ST_DEVICE static QueryTile& tile() { return Block::control().tile; }
  ST_DEVICE static Item& planned() { return Block::control().planned; }

  /// Sets `job`, `tile` and `planned`, unless the work has ended.
  ST_DEVICE bool draw(bool first) const {
    ptx::sync_warp();
    if (ptx::ballot(lane_index() == 0 && draw_in_lane(first)) == 0) return false;
    // The pause keeps the job and the tile out of this warp's few registers.
    ptx::sync_warp();
    if (lane_index() == 0) {
      describe(tile(), planned());
      Block::control().block_row = first_block_row(params_.visibility.blocks, tile());
    }
    ptx::sync_warp();
    return true;
  }

  /// Tickets count through all sections, and only grow.
  ST_DEVICE bool draw_in_lane(bool first) const {
    if (params_.one_round.jobs != 0) return first && job().splits != 0;
    const Work& work = params_.work;
    Control& own = Block::control();
    if (first) own.items_before = own.section = 0;
    const u32 ticket =
        first ? ptx::block_index() : ptx::block_count() + ptx::atomic_add(work.tickets, 1);
    for (; own.section < work.section_count; ++own.section) {
      const u32 item = ticket - own.items_before;
      const u32 number = work.parts.divide(item);
      // Both loads are in flight together, so the first may be of no job.
      own.job =
          work.jobs[i64{own.section} * work.capacity + mask::least<u32>(number, work.capacity - 1)];
      const u32 items = work.sections[own.section].jobs * work.parts.value;
      if (item < items) {
        planned().column = work.parts.remainder(item) * Block::kWidth;
        tile() = work.load_tile(job().tile);
        return true;
      }
      own.items_before += items;
    }
    return false;
  }

  ST_DEVICE void describe(const QueryTile& tile, Item& item) const {
    item.sequence = tile.sequence;
    item.batch = tile.batch;
    item.position = tile.position;
    item.row = tile.row;
    item.key_row = tile.key_row;
    item.head = tile.head;
    item.packing = tile.packing;
    item.rows = tile.rows();
    item.kv_head = tile.kv_head;
    item.split = job().splits > 1;
    item.passes_through = job().passes_through != 0;
    if (item.split) {
      item.lse = job().partial_row + job().split * tile.rows();
      item.out = item.lse * params_.partials.columns + item.column;
    } else {
      item.lse = offset_of(params_.results.lse, tile.batch, tile.row, tile.head);
      item.out = offset_of(params_.results.out, tile.batch, tile.row, tile.head, item.column);
    }
    if constexpr (Block::kRotates) {
      item.past = tile.past;
      item.first_row = tile.row - tile.query;
    }
    if constexpr (Block::kWidens) {
      // Masked scores are -inf when they meet the scale, so it must not be 0.
      constexpr float kLeastScale = 1e-25F;
      const auto read = [&](const View<1>& scales) {
        return scales.data == nullptr ? 1 : load_float(scales, item.kv_head);
      };
      const float k_scale = read(params_.pages.k_scale);
      item.v_scale = read(params_.pages.v_scale);
      item.k_scale = ptx::max(ptx::abs(k_scale), kLeastScale);
      item.negates_keys = k_scale < 0;
    }
  }

  /// A tile with more rows than a block holds makes several items.
  ST_DEVICE void walk_slices() {
    if constexpr (kIsHopper) {
      walk();
    } else {
      for (int row = 0; row < planned().rows; row += Block::kRows) {
        if (lane_index() == 0) {
          planned().number = items_++;
          planned().first_strip = static_cast<u8>(row / kWarpRows);
        }
        ptx::sync_warp();
        walk();
      }
    }
  }

  ST_DEVICE void walk() {
    flags_ = planned().rows <= kSlabRows ? Step::kFirst | Step::kFew : Step::kFirst;
    const int end = tile().end_key;
    const int stride = job().splits * Block::kKeys;
    int first = (tile().first_key / Block::kKeys + job().split) * Block::kKeys;
    while (first < end) {
      const int key = first + lane_index() * stride;
      const Cover cover = key < end ? cover_of(key) : Cover{};
      // Memory that is busy with keys would take longer over each step's entries than a step may.
      if (cover.visited != 0 && is_paged(params_.pages)) {
        prefetch_entries(params_.pages, tile().sequence, key, mask::least(key + Block::kKeys, end));
      }
      const u32 visited = ptx::ballot(cover.visited != 0);
      for (u32 left = visited; left != 0; left &= left - 1) {
        const int lane = ptx::lowest_bit(left);
        queue_step(lane, first + lane * stride, end, cover);
      }
      first += kWarpThreads * stride;
      if (visited == 0 && first < end) {
        first += round_up(skip_empty_words(first, end) - first, stride);
      }
    }
    if (flags_ & Step::kFirst) queue_step(0, 0, 0, {});
  }

  /// The tile's queries in a row of blocks. Such a row starts with a strip.
  ST_DEVICE int block_queries() const {
    return mask::least<int>(1 << params_.visibility.blocks.row_shift, tile().packing.queries);
  }

  /// A byte of 1 for each strip that has one of the first `rows` rows.
  ST_DEVICE static u64 strips_of(int rows) {
    return kEveryStrip >> (64 - ceil_div(rows, kWarpRows) * 8);
  }

  /// A word of the bitmaps of one of the tile's queries. Blocks past the lists are masked.
  ST_DEVICE mask::BlockBits bits_at(int query, int word) const {
    const mask::Blocks& blocks = params_.visibility.blocks;
    const int row = (tile().query + query) >> blocks.row_shift;
    if (row >= blocks.rows || word >= blocks.words) return {};
    return mask::bits_of(blocks, Block::control().block_row + row, word);
  }

  /// Crosses a gap in the lists with a word, and not a tile, for each lane.
  ST_DEVICE int skip_empty_words(int key, int end) const {
    const int word_keys = mask::kWordColumns << params_.visibility.blocks.column_shift;
    for (int word = key / word_keys; word * word_keys < end; word += kWarpThreads) {
      u32 visited = 0;
      ST_NO_UNROLL
      for (int query = 0; query < tile().queries; query += block_queries()) {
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
      const u64 strips = strips_of(planned().rows);
      return {strips, kFull ? strips : 0, kFull};
    }
    Cover cover;
    const int column = key >> blocks.column_shift;
    const u32 columns = (2U << ((Block::kKeys - 1) >> blocks.column_shift)) - 1;
    const int heads = tile().packing.heads;
    const u64 strips = strips_of(mask::least(block_queries() * heads, planned().rows));
    ST_NO_UNROLL
    for (int query = 0; query < tile().queries; query += block_queries()) {
      const mask::BlockBits bits = bits_at(query, column / 32);
      const u32 visited = bits.visited >> column % 32 & columns;
      const u32 full = Block::Functions::kHasMask ? bits.full >> column % 32 & visited : visited;
      cover.visited |= visited * strips << query * heads / kWarpRows * 8;
      cover.full |= full * strips << query * heads / kWarpRows * 8;
      cover.all_full = cover.all_full && full == columns;
    }
    return cover;
  }

  /// Whether any of the keys from `key` up to `end` has no page.
  ST_DEVICE bool has_holes(int key, int end) const {
    const PageTable& pages = params_.pages;
    bool missing = false;
    ST_NO_UNROLL
    for (u32 column = pages.size.divide(key) + lane_index(); column <= pages.size.divide(end - 1);
         column += kWarpThreads) {
      missing |= page_at(pages, tile().sequence, column) < 0;
    }
    return ptx::ballot(missing) != 0;
  }

  /// Sets Step::present, and tells whether any key is.
  ST_DEVICE bool mark_present(Step& step, int key, int end) const {
    u32 any = 0;
    ST_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int own = key + lane_index() / 2 * 8 + 2 * i + lane_index() % 2;
      const u32 slots =
          ptx::ballot(own < end && find_in_pages(params_.pages, tile().sequence, own).page >= 0);
      if (lane_index() == 0) step.present[i] = slots;
      any |= slots;
    }
    return any != 0;
  }

  /// The whole warp calls it, and `cover` counts in lane `writer`.
  ST_DEVICE void queue_step(int writer, int key, int end, const Cover& cover) {
    const int step_end = mask::least(key + Block::kKeys, end);
    const bool holes = is_paged(params_.pages) && key < end && has_holes(key, step_end);
    Step& step = Block::entry(step_);
    Block::queue().acquire(step_);
    if (holes) {
      if (!mark_present(step, key, step_end)) return;
      flags_ |= Step::kHoles;
    }
    if (lane_index() < kItemWords) {
      reinterpret_cast<i32*>(&step.item)[lane_index()] =
          reinterpret_cast<const i32*>(&planned())[lane_index()];
    }
    if (lane_index() == writer) {
      const Visibility& visibility = params_.visibility;
      const int keys_left = end - key;
      const int ahead = tile().position + 1 - key;
      step.key = key;
      step.count = clamp(keys_left, 0, Block::kKeys);
      step.behind = clamp(ahead - visibility.window, -kMostTileRows, Block::kKeys);
      step.ahead = visibility.causal ? clamp(ahead, -kMostTileRows, Block::kKeys) : Block::kKeys;
      step.visited = cover.visited;
      step.full = cover.full;
      // Not from the clamped numbers: ptxas 13.0 gets `clamp(x, 0, n) == n` wrong.
      const bool inside = keys_left >= Block::kKeys &&
                          (!visibility.causal || ahead >= Block::kKeys) &&
                          ahead - visibility.window + tile().queries <= 1;
      step.flags = flags_ | (cover.all_full ? 0 : Step::kBlocks) | (inside ? 0 : Step::kEdge);
    }
    Block::queue().publish(step_++);
    flags_ = 0;
  }

  const AttentionParams& params_;
  u32 step_ = 0;
  u32 items_ = 0;  // in lane 0
  u32 flags_ = 0;  // that the next step has whatever its keys
};

}  // namespace sparsetile::attn
