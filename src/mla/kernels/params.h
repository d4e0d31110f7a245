#pragma once

// The parameters of the MLA kernels, shared by host and device.

#include "device/divisor.h"
#include "device/tensor_map.h"
#include "device/view.h"

namespace sparsetile::mla {

inline constexpr int kTileKeys = 64;
/// The rows of the wide kernel: heads, or neighbouring queries times their heads.
inline constexpr int kWideRows = 64;
inline constexpr int kMaxTileQueries = 16;
inline constexpr int kAttentionThreads = 384;
inline constexpr int kUnionThreads = 256;
/// For the kernels that run as one block.
inline constexpr int kScheduleThreads = 1024;
inline constexpr int kScheduleSharedBytes = kScheduleThreads / 32 * 4;
inline constexpr int kJoinThreads = 128;

enum class KeyFormat : u8 { kPlain, kFp8V32, kFp8V4 };

/// Aligned rows lie a whole number of units past `origin`, fewer than 2^32 - 1: modulo 2^32,
/// `first + r * row_units + r / page_size * gap_units`. `unit` is 0 for rows that do not.
struct RowGrid {
  const u8* origin;
  u32 unit;
  u32 first;
  u32 row_units;
  u32 gap_units;
};

/// Where a source's rows lie, in bytes. Row `r` is `r * row_stride + r / page_size * page_gap` past
/// the first of its batch and group, and its scales follow the same rule.
struct Keys {
  const u8* data;
  i64 batch_stride;
  i64 group_stride;
  i64 row_stride;
  i64 page_gap;
  i64 column_stride;
  const u8* scales;
  i64 scale_stride;
  i64 scale_gap;
  RowGrid grid;
  device::Divisor page_size;
};

/// What decides the rows of a source that a query sees.
struct Picks {
  device::View<4> indices;      // [B, S, G, K]
  device::View<2> lengths;      // [B, S]
  device::View<2> block_table;  // [sequences, P]
  device::View<1> kv_lengths;   // [sequences]; replaces the indices, in dense attention
  i64 kv_stride;
  device::Divisor page_size;
  i32 count;  // K
  /// What an index lies below: the rows, the slots, or the positions that the table covers.
  i32 range;
  i32 pages;
  bool causal;
};

/// Which sequence a query belongs to, and where it stands.
struct Sequences {
  device::View<1> q_starts;   // [count + 1]
  device::View<1> q_offsets;  // [count]; replaces q_offset
  i64 q_offset;
  i32 count;
};

/// How a call is cut into items. An item is `tile_queries` neighbouring queries times `tile_heads`
/// heads of one group. Items are numbered by batch, group, query tile and head block, in that
/// order. The head blocks of one query tile form a unit.
struct Tiling {
  i32 groups;
  i32 queries;
  i32 group_heads;
  i32 tile_queries;
  i32 tile_heads;
  i32 query_tiles;
  i32 head_blocks;
  i32 units;
  i32 items;
  device::Divisor by_groups;
  device::Divisor by_tile_heads;
  device::Divisor by_query_tiles;
  device::Divisor by_head_blocks;

  constexpr i32 rows() const { return tile_queries * tile_heads; }
  constexpr i32 row_groups() const { return (rows() + 7) / 8; }
};

/// For each query tile, the ascending union of its queries' picks and who picked what.
struct Unions {
  i32* sizes;  // [items]; kNotShared where the queries are better off alone
  void* rows;  // [items, capacity]; -1 from the size to the end of its tile
  u32* masks;  // [items, tile_queries, capacity / 32]
  i32 capacity;
  /// Whether `rows` has 16 bits an entry, and not 32. Never on Hopper.
  bool short_rows;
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

/// The schedule of a small batch. The units' costs, in tiles of keys, are laid end to end and cut
/// into equal spans. A team, which has a block for each head block, takes one span.
struct Spans {
  /// 0 when blocks draw whole items instead.
  i32 teams;
  // Every unit's cost and a span's length, unless the device measures them.
  device::Divisor unit_cost;
  i32 length;
  i32* starts;  // [units + 2]: the measured costs before each unit and in all, then the length
  i32* owners;  // [teams]: the unit in which each span begins
};

/// One row of a softmax over some of the keys, in base 2.
struct alignas(16) PartialSoftmax {
  float reference;
  float peak;
  float sum;
};

/// The results of items that a span's end cuts. A block has two slots: for the item that it enters
/// in the middle, and for the one that it begins and does not end.
struct Partials {
  /// [slots, row_groups, Dv / 8, 8 rows, 8 columns], not normalised. A warp's fragments and the
  /// join's loads then cover whole lines.
  float* sums;
  PartialSoftmax* softmax;  // [slots, row_groups, 8 rows]
};
inline constexpr i32 kWholeItem = -1;

/// The results that have one number a row.
struct RowResults {
  device::View<1> sink;  // [H]
  device::View<3> lse;   // [B, S, H]
  device::View<3> max_logits;
  bool flash_mla_lse;
};

struct AttentionParams {
  device::TensorMap q;    // [B, S, G, group_heads, D]
  device::TensorMap out;  // [B, S, G, group_heads, Dv]
  /// Dense attention's pages, [1, 1, pages, page_size, D], in boxes of `box_keys` rows.
  device::TensorMap pages;
  /// 0 if there is no such map.
  i32 box_keys;
  Tiling tiling;
  Work work;
  Spans spans;
  /// Replaces the indices unless its pointers are null.
  Unions unions;
  Sequences sequences;
  i32 sources;
  float scale;  // to base-2 logits
  RowResults results;
  Partials partials;
  Picks picks[2];
  Keys keys[2];
  // The portable kernel's q and out, [B, S, H, columns], with rows aligned to 16 bytes.
  device::View<4> q_rows;
  device::View<4> out_rows;
};

struct UnionParams {
  Picks picks;
  Sequences sequences;
  Tiling tiling;
  Unions unions;
};

struct WorkListParams {
  const i32* union_sizes;
  Tiling tiling;
  Work shared;  // query tiles
  Work alone;   // single queries
};

struct SpanParams {
  Picks picks;
  Sequences sequences;
  Tiling tiling;
  Spans spans;
  i32 join_cost;
};

/// A thread of the join takes `vectors` runs of four columns of one row, `parts` parts at a time.
struct JoinShape {
  int vectors;
  int parts;
  int resident_blocks;

  /// The blocks that one group of eight rows needs.
  constexpr int blocks(int value_dim) const {
    const int columns = kJoinThreads / 8 * 4 * vectors;
    return (value_dim + columns - 1) / columns;
  }
};
/// By the parts that an item has on average: up to two, up to four, and more. Each shape takes its
/// usual calls in one round of blocks.
inline constexpr JoinShape kJoinShapes[] = {{8, 2, 4}, {2, 4, 6}, {1, 16, 3}};
inline constexpr int kJoinShapeCount = sizeof(kJoinShapes) / sizeof(JoinShape);

struct JoinParams {
  device::View<4> out;  // [B, S, H, Dv], rows aligned to 16 bytes
  Tiling tiling;
  Spans spans;
  Partials partials;
  RowResults results;
  i32 value_dim;
  bool float16;
};

/// A tile of keys costs the wide kernel about 4/3 of what it costs the narrow one on Hopper, and
/// 5/4 on the portable path. So sharing pays up to a union of this size.
constexpr i64 largest_paying_union(i64 picks, bool hopper) {
  return hopper ? picks * 3 / 4 : picks * 13 / 16;
}

constexpr i32 tiles_of(i32 keys) { return keys / kTileKeys + (keys % kTileKeys != 0 ? 1 : 0); }

}  // namespace sparsetile::mla
