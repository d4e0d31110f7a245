#pragma once

// The parameters of the attention kernels, shared by host and device.

#include "device/tensor_map.h"
#include "device/view.h"
#include "mask/kernels/batch.h"
#include "mask/kernels/blocks.h"
#include "mask/kernels/captures.h"

namespace sparsetile::attn {

inline constexpr int kTileQueries = 128;
/// A column of blocks this wide, as a power of two, covers any step.
inline constexpr int kWholeStepShift = 7;
inline constexpr int kAttentionThreads = 384;
inline constexpr int kScheduleThreads = 1024;
/// A counter a thread, and one a warp.
inline constexpr int kScheduleSharedBytes = (kScheduleThreads + kScheduleThreads / 32) * 4;

/// How scores become logits, before any score function.
enum class Scaling : u8 { kPositive, kAnySign, kSoftcap };

/// Up to kTileQueries neighbouring queries of one sequence. No field needs clamping.
struct QueryTile {
  i32 sequence;
  i32 batch;     // in the tensors: 0 when they are ragged
  i32 head;      // the first that the tile stands for
  i32 query;     // the first, in its sequence
  i32 position;  // of that query
  i32 row;       // of that query in q
  i32 rows;
  i32 key_row;  // of the sequence's first key in k
  // The keys that any of the queries may see lie in this range.
  i32 first_key;
  i32 end_key;
};

/// Where the lists hold the first row of blocks of a tile's sequence.
constexpr i64 first_block_row(const mask::Blocks& blocks, const QueryTile& tile, int head) {
  return mask::row_of(blocks, tile.sequence, head, tile.row - tile.query, 0);
}

/// All that hides keys from queries, but for the lengths and the mask function.
struct Visibility {
  mask::Blocks blocks;  // without lists, its columns are of kWholeStepShift
  i32 window;           // for none, wider than any query can look
  bool causal;
};

/// An item is a tile of queries, a head, and one part of the value's columns. The list holds each
/// tile once for a run of `heads` heads that share both keys and mask.
struct Work {
  struct Counters {
    u32 tickets;
    u32 items;
  };

  QueryTile* tiles;
  Counters* counters;
  i32 heads;
  i32 parts;
};

/// q, k or v as [B, L, H, columns].
struct Source {
  /// For TensorLoader, which describes it.
  device::TensorMap map;
  device::View<4> view;
  i32 columns;
  /// Whether each pair of columns is a word on a 4-byte boundary.
  bool aligned_words;
};

struct AttentionParams {
  Source q;
  Source k;
  Source v;
  device::View<4> out;   // [B, Lq, Hq, Dv]
  device::View<3> lse;   // [B, Lq, Hq]
  device::View<1> sink;  // [Hq]
  Visibility visibility;
  Work work;
  i32 group_heads;
  float scale;
  float softcap;
  /// Whether every row of out is contiguous and starts on a 16-byte boundary.
  bool aligned_out;
  mask::Tables tables;
};

struct ScheduleParams {
  mask::DeviceBatch batch;
  i32 kv_heads;
  i32 group_heads;
  i32 tile_keys;
  Visibility visibility;
  Work work;
  /// [sections, 2, sequences + kExtraRuns], for ragged queries.
  i32* runs;
};

/// Ragged queries have a run of padding at each end, and a last entry closes the list of runs.
inline constexpr int kExtraRuns = 3;

}  // namespace sparsetile::attn
