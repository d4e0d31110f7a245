#pragma once

// The tile sizes of one variant of the attention kernel, and its shared memory.

#include "attention/kernels/params.h"
#include "core/arithmetic.h"
#include "device/shared_layout.h"

namespace sparsetile::attn {

inline constexpr int kConsumers = kTileQueries / device::kSlabRows;
inline constexpr int kConsumerWarps = 4 * kConsumers;
inline constexpr int kMaxStages = 3;
inline constexpr int kQueueSteps = 8;

/// A tile of queries, a head and a part of the values, with its addresses worked out.
struct Item {
  // Offsets of the first results.
  i64 out;
  i64 lse;
  float sink;
  // As in QueryTile.
  i32 sequence;
  i32 batch;
  i32 position;
  i32 row;
  i32 rows;
  i32 key_row;
  i32 head;
  i32 kv_head;
  i32 column;  // the part's first
};

/// One tile of keys of an item.
struct Step {
  static constexpr u32 kFirst = 1;   // of its item
  static constexpr u32 kBlocks = 2;  // not all of its blocks are full
  static constexpr u32 kEdge = 4;    // `count`, `behind` or `ahead` hides a pair
  static constexpr u32 kMasked = kBlocks | kEdge;
  static constexpr u32 kStop = 8;  // no step: the work has ended

  Item item;
  u32 flags;
  i32 key;    // the first, in its sequence
  i32 count;  // of keys; 0 in the only step of an item that sees none
  // Row r of the tile sees the step's keys from r + behind up to, not including, r + ahead.
  i32 behind;
  i32 ahead;
  // A byte for each consumer warp, with a bit for each column of mask blocks in the step.
  u64 visited;
  u64 full;
};

struct Control {
  device::PipelineBarriers<kQueueSteps> queue;
  device::PipelineBarriers<kMaxStages> queries;
  device::PipelineBarriers<kMaxStages> keys;
  device::PipelineBarriers<kMaxStages> values;
  Step steps[kQueueSteps];
  Item planned;  // the planner's own
};

struct Tiles {
  int depth;  // columns of q and k; zeros follow the head size
  int width;  // columns of v and out in one item
  int keys;   // in a step
  int query_stages;
  int key_stages;
  int value_stages;

  constexpr int depth_slabs() const { return ceil_div(depth, device::kSlabColumns); }
  constexpr int width_slabs() const { return width / device::kSlabColumns; }
  constexpr int query_bytes() const { return depth_slabs() * kTileQueries * device::kSlabRowBytes; }
  constexpr int key_bytes() const { return depth_slabs() * keys * device::kSlabRowBytes; }
  constexpr int value_bytes() const { return width_slabs() * keys * device::kSlabRowBytes; }

  // Offsets in shared memory. The queries come first.
  constexpr int keys_at() const { return query_stages * query_bytes(); }
  constexpr int values_at() const { return keys_at() + key_stages * key_bytes(); }
  constexpr int staging_at() const { return values_at() + value_stages * value_bytes(); }
  constexpr int control_at() const { return staging_at() + kConsumers * device::kSlabBytes; }
  constexpr int shared_bytes() const { return control_at() + static_cast<int>(sizeof(Control)); }
};

}  // namespace sparsetile::attn
