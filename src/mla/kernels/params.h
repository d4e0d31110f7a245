#pragma once

// The parameters of the sparse MLA kernels, shared by host and device.

#include "device/tensor_map.h"
#include "device/view.h"

namespace sparsetile::mla {

inline constexpr int kTileKeys = 64;
/// The rows of the wide kernel: heads, or neighbouring queries times their heads.
inline constexpr int kWideRows = 64;
inline constexpr int kMaxTileQueries = 16;
inline constexpr int kAttentionThreads = 384;
inline constexpr int kUnionThreads = 256;
inline constexpr int kUnionResidentBlocks = 4;
inline constexpr int kWorkListThreads = 1024;
inline constexpr int kWorkListSharedBytes = kWorkListThreads / 32 * 4;

/// What decides the rows that a query sees.
struct Picks {
  device::View<4> indices;    // [B, S, G, K]
  device::View<2> lengths;    // [B, S]
  device::View<1> q_offsets;  // [B]; replaces q_offset
  i64 q_offset;
  i64 kv_stride;
  i32 count;  // K
  i32 keys;   // N
  bool causal;
};

/// How a call is cut into items. An item is `tile_queries` neighbouring queries times `tile_heads`
/// heads of one group. Items are numbered by batch, group, query tile and head block, in that
/// order.
struct Tiling {
  i32 groups;
  i32 queries;
  i32 group_heads;
  i32 tile_queries;
  i32 tile_heads;
  i32 query_tiles;
  i32 head_blocks;
  i32 items;
};

/// For each query tile, the ascending union of its queries' picks and who picked what.
struct Unions {
  i32* sizes;  // [items]; kNotShared where the queries are better off alone
  i32* rows;   // [items, capacity]; -1 from the size to the end of its tile
  u32* masks;  // [items, tile_queries, capacity / 32]
  i32 capacity;
};
inline constexpr i32 kNotShared = -1;

/// Blocks start with the item at their own index, and then draw tickets for the next.
struct WorkCounters {
  u32 tickets;
  u32 listed;
};

struct Work {
  /// Null when there is a block for each item.
  WorkCounters* counters;
  /// `counters->listed` items. Null for all items, last first, since causal lists grow.
  i32* list;
};

struct AttentionParams {
  device::TensorMap q;    // [B, S, G, group_heads, D]
  device::TensorMap out;  // [B, S, G, group_heads, Dv]
  device::View<4> kv;     // [B, N, G, D]
  device::View<1> sink;   // [H]
  device::View<3> lse;    // [B, S, H]
  device::View<3> max_logits;
  Picks picks;
  /// Replaces `picks` unless its pointers are null.
  Unions unions;
  Tiling tiling;
  Work work;
  float scale;  // to base-2 logits
  bool flash_mla_lse;
};

struct UnionParams {
  Picks picks;
  Tiling tiling;
  Unions unions;
};

struct WorkListParams {
  const i32* union_sizes;
  Tiling tiling;
  Work shared;  // query tiles
  Work alone;   // single queries
};

/// A tile of keys costs the wide kernel about 4/3 of what it costs the narrow one, so sharing pays
/// up to a union of this size.
constexpr i64 largest_paying_union(i64 picks) { return picks * 3 / 4; }

}  // namespace sparsetile::mla
