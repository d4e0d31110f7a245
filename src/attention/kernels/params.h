#pragma once

// The parameters of the attention kernels, shared by host and device.

#include "device/divisor.h"
#include "device/tensor_map.h"
#include "device/view.h"
#include "mask/kernels/batch.h"
#include "mask/kernels/blocks.h"
#include "mask/kernels/captures.h"

namespace sparsetile::attn {

inline constexpr int kMostTileRows = 128;
inline constexpr int kMostStepKeys = 128;
/// A column of blocks this wide, as a power of two, covers any step.
inline constexpr int kWholeStepShift = 7;
inline constexpr int kScheduleThreads = 1024;
/// A counter a thread, three a warp, and four for the section.
inline constexpr int kScheduleSharedBytes = (kScheduleThreads + kScheduleThreads / 32 * 3 + 4) * 4;
inline constexpr int kJoinWarps = 8;
inline constexpr int kJoinThreads = 32 * kJoinWarps;
/// The columns of a row that one warp joins.
inline constexpr int kJoinColumns = 128;
/// With so many heads in a tile, a mask function runs on a quarter of the pairs.
inline constexpr int kHeadsForShortMasks = 4;
/// No split of a tile's keys has fewer steps.
inline constexpr int kLeastSplitSteps = 2;
/// For a tile's share of the splits. It outweighs rounding errors, but adds up to less than one
/// row.
inline constexpr float kShareMargin = 1.000002F;
/// Splits fill the card at most this many times over.
inline constexpr int kMostSplitRounds = 7;

/// A split's steps far outweigh its results if it has so many.
template <class T>
constexpr T worthwhile_steps(T rows) {
  return 8 + rows / 4;
}

/// How scores become logits, before any score function.
enum class Scaling : u8 { kPositive, kAnySign, kSoftcap };

/// What has to be done to stored keys and values before the products can read them.
struct KeyForm {
  bool e4m3 = false;
  bool rotated = false;
};

/// How a tile's rows are shared out: each of up to `queries` queries has a row for each of `heads`
/// neighbouring heads.
struct Packing {
  u16 heads;
  u16 queries;
  u32 magic;

  static constexpr Packing of(int heads, int queries) {
    return {static_cast<u16>(heads), static_cast<u16>(queries), (0xFFFFU + heads) / heads};
  }

  constexpr int query(int row) const { return static_cast<int>(row * magic >> 16); }
  constexpr int head(int row) const { return row - query(row) * heads; }
};

/// Neighbouring queries of one sequence, in heads that share their keys. No field needs clamping.
struct alignas(16) QueryTile {
  i32 sequence;
  i32 batch;     // in the tensors: 0 when they are ragged
  i32 head;      // the first
  i32 query;     // the first, in its sequence
  i32 position;  // of that query
  i32 row;       // of that query in q
  i32 queries;
  i32 key_row;  // of the sequence's first key in k
  // The keys that any of the queries may see lie in this range.
  i32 first_key;
  i32 end_key;
  Packing packing;
  i32 steps;  // an estimate
  i32 kv_head;
  i32 past;     // the sequence's keys, less its queries
  i32 readers;  // of these keys: the sequence's tiles for one key head

  constexpr int rows() const { return queries * packing.heads; }
};

/// A tile, or one split of its keys: of the steps in its range, number `split` and every `splits`th
/// after it.
struct alignas(16) Job {
  u32 tile;
  i32 partial_row;  // split 0's first in Partials, if there are several
  u16 split;
  u16 splits;
  /// Whether its keys should leave L2 before anything else does.
  u32 passes_through;
};

/// Where the lists hold the first row of blocks of a tile's sequence.
constexpr i64 first_block_row(const mask::Blocks& blocks, const QueryTile& tile) {
  return mask::row_of(blocks, tile.sequence, tile.head, tile.row - tile.query, 0);
}

/// All that hides keys from queries, but for the lengths, the pages and the mask function.
struct Visibility {
  mask::Blocks blocks;  // without lists, its columns are of kWholeStepShift
  i32 window;           // for none, wider than any query can look
  bool causal;
};

/// An item is a job and one of `parts` parts of the value's columns.
struct Work {
  struct Section {
    u32 jobs;
    u32 joins;
    u32 join_rows;  // no tile to join has more
  };

  /// One multiprocessor stores all tiles of a section, and scattered stores would take it long. So
  /// they lie in planes, with 16 bytes of each tile in each.
  static constexpr int kPlanes = sizeof(QueryTile) / sizeof(device::Words4);
  struct Pieces {
    device::Words4 of_plane[kPlanes];
  };

  u32* tickets;
  Section* sections;
  Job* jobs;              // [sections, capacity]
  device::Words4* tiles;  // [kPlanes, plane_tiles]
  i64 plane_tiles;
  i32 section_count;
  i32 capacity;
  device::Divisor parts;

  constexpr QueryTile load_tile(u32 index) const {
    Pieces pieces{};
    for (int i = 0; i < kPlanes; ++i) pieces.of_plane[i] = tiles[i * plane_tiles + index];
    return __builtin_bit_cast(QueryTile, pieces);
  }

  constexpr void store_tile(u32 index, const QueryTile& tile) const {
    const auto pieces = __builtin_bit_cast(Pieces, tile);
    for (int i = 0; i < kPlanes; ++i) tiles[i * plane_tiles + index] = pieces.of_plane[i];
  }
};

struct alignas(8) PartialSoftmax {
  float reference;
  float sum;
};

/// The results of split tiles, before they are joined. A tile's splits follow each other.
struct Partials {
  Job* joins;               // [sections, splits / 2]
  PartialSoftmax* softmax;  // [sections, rows]
  float* sums;              // [sections, rows, columns]
  i32 splits;               // 0 if the call splits nothing
  i32 rows;
  i32 columns;
};

/// How far apart the batches and rows of a Source lie along its map's axis of places.
struct Spacing {
  i32 batch;
  i32 row;
};

/// q, k or v as [B, L, H, columns], or as [pages, page_size, H, columns].
struct Source {
  /// For TensorLoader, which describes it.
  device::TensorMap map;
  Spacing spacing;
  device::View<4> view;
  /// The rows of a box, or L if that is less.
  i32 box_rows;
  i32 columns;
  /// 16, 8 or 4 if every row is contiguous and made of aligned units of so many bytes, and else 0.
  i32 unit;
};

struct PageTable {
  device::View<2> entries;  // [sequences, P]; no data unless the call is paged
  device::Divisor size;
  i32 count;
  device::View<1> k_scale;  // [Hkv]
  device::View<1> v_scale;
};

/// What idle warps fetch into L2 while the scheduler runs: the start of the first sequences.
struct HeadStart {
  device::View<1> kv_lengths;
  device::Divisor kv_heads;
  device::Divisor sequences;
  i32 keys;  // 0 for none; within the table
};

/// As KeyRotation.
struct Rotation {
  device::View<2> frequencies;
  device::View<2> places;
  device::View<1> positions;
  i32 pairs;
  float factor;
  bool interleaved;
};

struct Results {
  device::View<4> out;   // [B, Lq, Hq, Dv]
  device::View<3> lse;   // [B, Lq, Hq]
  device::View<1> sink;  // [Hq]
  i32 columns;
  /// Whether the rows of out are made of aligned 16-byte pieces, and those of a tile lie within
  /// 2^31 numbers of its first.
  bool aligned;
  /// Whether they are made of aligned 4-byte words.
  bool has_words;
};

/// How one packing cuts the queries and heads of a key head into tiles.
struct Cut {
  Packing packing;
  device::Divisor queries;
  device::Divisor head_runs;

  static constexpr Cut of(const Packing& packing, int group_heads) {
    return {packing, device::Divisor::of(packing.queries),
            device::Divisor::of(group_heads / packing.heads)};
  }

  constexpr u32 tiles(u32 count) const {
    return queries.divide(count + queries.value - 1) * head_runs.value;
  }
};

/// How a call's queries are cut into tiles.
struct Tiling {
  mask::DeviceBatch batch;
  device::Divisor kv_heads;
  i32 step_shift;  // log2 of a step's keys
  /// A sequence takes `packed` if that makes fewer tiles, or as many and it `prefers_packed`.
  Cut single;
  Cut packed;
  bool prefers_packed;
};

struct ScheduleParams {
  Tiling tiling;
  /// Each section has so many streams, and the first `longer_sections` one more.
  u32 section_streams;
  u32 longer_sections;
  Visibility visibility;
  Work work;
  Partials partials;
  /// That draw the items.
  i32 blocks;
  /// In a section of up to so many steps, keys with one reader pass through L2.
  float passing_steps;
  /// As in HeadStart.
  i32 head_start_sequences;
  /// [sections, 2, sequences + kExtraRuns] for ragged queries, or null to use shared memory.
  i32* runs;
};

/// Ragged queries have a run of padding at each end, and a last entry closes the list of runs.
inline constexpr int kExtraRuns = 3;

/// For a call of so few tiles that no block takes more than one item. It needs no scheduler.
struct OneRound {
  i32 jobs;       // the most; 0 in any other call
  i32 tile_rows;  // the most
};

struct AttentionParams {
  Source q;
  Source k;
  Source v;
  /// As `q.map`, for tiles of several heads.
  device::TensorMap packed_q;
  /// The rows of a box of `k.map` and `v.map`. No box crosses the end of a page.
  i32 box_keys;
  PageTable pages;
  HeadStart head_start;
  Rotation rotation;
  Results results;
  Visibility visibility;
  Work work;
  Partials partials;
  float scale;
  float softcap;
  mask::Tables tables;
  OneRound one_round;
  // For that round, as in ScheduleParams.
  u32 streams;
  float passing_steps;
  Tiling tiling;
};

struct JoinParams {
  Results results;
  Work work;
  Partials partials;
  OneRound one_round;
};

}  // namespace sparsetile::attn
