#pragma once

// The tile sizes of one variant of the attention kernel, and its shared memory.

#include "attention/kernels/params.h"
#include "core/arithmetic.h"
#include "device/shared_layout.h"

namespace sparsetile::attn {

inline constexpr int kProducerThreads = 128;
inline constexpr int kConverters = 2;
inline constexpr int kMaxStages = 4;
inline constexpr int kQueueSteps = 8;

/// A tile of queries and a part of the values, with its addresses worked out.
struct Item {
  // Offsets of the first results: in Results, or if it is `split` in Partials.
  i64 out;
  i64 lse;
  // As in QueryTile.
  i32 sequence;
  i32 batch;
  i32 position;
  i32 row;
  i32 key_row;
  i32 head;
  i32 past;
  Packing packing;
  i32 first_row;  // of the sequence, in q
  i32 rows;       // of the tile, that have a query
  i32 kv_head;
  i32 column;  // the part's first
  // Of e4m3 pages. Keys take their scale's sign as they are widened, so `k_scale` is positive.
  float k_scale;
  float v_scale;
  // Not set on Hopper.
  u32 number;      // among the block's items
  u8 first_strip;  // of the tile, where Tiles::rows is less than a tile

  bool negates_keys;
  bool split;
  bool passes_through;
};

/// One tile of keys of an item.
struct Step {
  static constexpr u32 kFirst = 1;   // of its item
  static constexpr u32 kBlocks = 2;  // not all of its blocks are full
  static constexpr u32 kEdge = 4;    // `count`, `behind` or `ahead` hides a pair
  static constexpr u32 kHoles = 8;   // some of its keys have no page
  static constexpr u32 kMasked = kBlocks | kEdge | kHoles;
  static constexpr u32 kFew = 16;   // with kFirst: the item's rows fit one slab
  static constexpr u32 kStop = 32;  // no step: the work has ended

  Item item;
  u32 flags;
  i32 key;    // the first, in its sequence
  i32 count;  // of keys; 0 in the only step of an item that sees none
  // Query i of the tile sees the step's keys from i + behind up to, not including, i + ahead.
  i32 behind;
  i32 ahead;
  // A byte for each strip of 16 rows, with a bit for each column of mask blocks in the step.
  u64 visited;
  u64 full;
  /// With kHoles: the slots that have a page, for each of the four lanes that share a row.
  u32 present[4];
};

struct Control {
  device::PipelineBarriers<kQueueSteps> queue;
  device::PipelineBarriers<kMaxStages> queries;
  device::PipelineBarriers<kMaxStages> keys;
  device::PipelineBarriers<kMaxStages> values;
  // Take the place of `keys.full` and `values.full` for a loader whose tiles are then converted.
  u64 landed_keys[kMaxStages];
  u64 landed_values[kMaxStages];
  Step steps[kQueueSteps];
  // The planner's own.
  i32 section;
  u32 items_before;  // that section's
  i64 block_row;     // where the lists hold the first row of the tile's sequence
  Job job;
  QueryTile tile;
  Item planned;
};

struct Tiles {
  int depth;  // columns of q and k; zeros follow the head size
  int width;  // columns of v and out in one item
  int keys;   // in a step
  int query_stages;
  int key_stages;
  int value_stages;
  /// Of queries in shared memory. With fewer than a tile has, it is taken in several items.
  int rows = kMostTileRows;
  /// Whether results are staged in the first slab of the queries, which delays the next ones.
  bool stages_in_queries = false;
  /// Whether each converter keeps a sequence's rotary frequencies.
  bool holds_frequencies = false;

  /// Consumers, one for each strip of 16 rows.
  constexpr int warps() const { return rows / 16; }
  constexpr int threads() const { return kProducerThreads + 32 * warps(); }
  constexpr int depth_slabs() const { return ceil_div(depth, device::kSlabColumns); }
  constexpr int width_slabs() const { return width / device::kSlabColumns; }
  constexpr int query_bytes() const { return depth_slabs() * rows * device::kSlabRowBytes; }
  constexpr int key_bytes() const { return depth_slabs() * keys * device::kSlabRowBytes; }
  constexpr int value_bytes() const { return width_slabs() * keys * device::kSlabRowBytes; }

  // Offsets in shared memory. The queries come first.
  constexpr int keys_at() const { return query_stages * query_bytes(); }
  constexpr int values_at() const { return keys_at() + key_stages * key_bytes(); }
  constexpr int rings_end() const { return values_at() + value_stages * value_bytes(); }
  constexpr int staging_at() const { return stages_in_queries ? 0 : rings_end(); }
  constexpr int control_at() const {
    return rings_end() + (stages_in_queries ? 0 : rows * device::kSlabRowBytes);
  }
  constexpr int frequencies_at() const { return control_at() + static_cast<int>(sizeof(Control)); }
  constexpr int shared_bytes() const {
    return frequencies_at() +
           (holds_frequencies ? kConverters * depth / 2 * static_cast<int>(sizeof(float)) : 0);
  }
};

}  // namespace sparsetile::attn
