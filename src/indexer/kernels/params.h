#pragma once

// What the host and the indexer's kernels share: parameters, and the layout of shared memory.

#include "device/divisor.h"
#include "device/shared_layout.h"
#include "device/tensor_map.h"
#include "device/view.h"

namespace sparsetile::indexer {

/// The run of rows that one launch takes. Row `r` of a call is query `r % S` of batch `r / S`.
struct Rows {
  device::View<2> starts;
  device::View<2> ends;
  device::View<1> q_starts;
  i32 q_starts_count;
  device::Divisor queries;  // S
  i32 columns;              // N
  i32 first;
  i32 count;
};

/// Scores `[B, S, N]`. A scratch array holds only one launch's rows, so `origin` is negative there.
struct Scores {
  device::View<3> view;
  i64 origin;
};

/// The most blocks that share a row.
inline constexpr int kMaxParts = 32;

struct alignas(8) ListSummary {
  u32 count;
  u32 spread;
};

/// How the blocks that share a row meet. `arrivals` starts as zero.
struct Meeting {
  u32 arrivals;
  ListSummary parts[kMaxParts];
};

// Scoring.

/// The unit of work, and the rows of one wgmma.
inline constexpr int kBlockKeys = device::kSlabRows;
/// The columns of one wgmma: the heads of one warpgroup's queries.
inline constexpr int kGroupHeads = 128;
/// More columns, for the part of the scores that is linear in the keys.
inline constexpr int kLinearColumns = 8;
inline constexpr int kKeyStages = 4;
/// Smaller tensor copies are slower than the loads that they would replace.
inline constexpr int kMinBoxRows = 4;
inline constexpr int kMaxKeySlabs = 4;
inline constexpr int kHopperLaunchRows = 2048;
inline constexpr int kPortableLaunchRows = 1024;
inline constexpr int kPortableWarps = 8;
/// The portable kernel's stages together, on cards with 99 KB and with more.
inline constexpr int kSmallRingBytes = 64 << 10;
inline constexpr int kLargeRingBytes = 128 << 10;

constexpr int scoring_groups(int slabs) { return slabs == kMaxKeySlabs ? 1 : 3; }
constexpr int scoring_threads(int slabs) { return (scoring_groups(slabs) + 1) * 128; }

/// Hopper's kernel has forms of its own for e4m3 with 64 heads of 128.
enum class ScoringForm : u8 {
  kGeneral,
  /// Writes scratch whose rows hold the upper 16 bits of all their scores, and then the lower ones.
  /// They are whole blocks of keys long, and may be written outside their windows.
  kHalves,
  /// A product has one query, not two. The scores' bits are the same.
  kNarrow,
};

/// Vectors of numbers, which the kernel reads 16 bytes at a time.
struct Vectors {
  const u8* data;
  /// In bytes: the three outer dimensions, then the numbers of a vector.
  i64 strides[4];
  i32 bytes;
  /// The widest load that suits them all: 16 or 4 bytes, or else 1.
  i32 access;
};

struct Keys {
  /// `[1, 1, pages, page_size, D]`, unless `box_rows` is 0.
  device::TensorMap map;
  /// `[1, pages, page_size, D]`. Flat keys are one page.
  Vectors vectors;
  device::View<2> table;
  /// Null for none. Pages of scales lie as far apart as those of keys.
  const u8* scales;
  i64 scale_stride;
  device::Scalar scale_type;
  bool scales_are_words;
  /// Whether several tiles read each key.
  bool reused;
  i32 pages;
  /// How many sequences' first keys to prefetch; 0 for none.
  i32 cold_sequences;
  /// Unused without a table.
  device::Divisor page_size;
  i32 box_rows;
};

struct ScoreParams {
  Keys keys;
  Vectors q;  // [B, S, H, D]
  device::View<3> weights;
  Rows rows;
  Scores scores;
  /// One a row, to be zeroed for the selection that follows; or null.
  Meeting* meetings;
  i32 heads;
  /// Between two columns of the scores, in bytes.
  i32 score_stride;
};

/// What every block works out of the launch's rows before it starts.
template <int kRows>
struct RowTable {
  i32 sequence[kRows];
  i32 start[kRows];
  i32 end[kRows];
  /// The cost of the tiles that start before each row.
  u32 cost_before[kRows + 1];
};

/// A key's score is `sum * scale + bias`. An absent key is zeros, with a bias of -inf.
struct alignas(8) KeyScale {
  float scale;
  float bias;
};

/// For keys of kSlabs times 128 bytes.
template <int kSlabs>
struct HopperStorage {
  static constexpr int kGroups = scoring_groups(kSlabs);
  static constexpr int kStageBlocks = kSlabs == 1 ? 4 : 1;
  static constexpr int kQuerySlabBytes =
      (kGroupHeads + (kSlabs == 1 ? kLinearColumns : 0)) * device::kSlabRowBytes;

  u8 keys[kKeyStages][kStageBlocks][kSlabs][device::kSlabBytes];
  u8 q[kGroups][kSlabs][kQuerySlabBytes];
  alignas(16) float weights[kGroups][kGroupHeads];
  /// For each of up to two queries, and each warp.
  float largest[kGroups][2][4];
  KeyScale scales[kKeyStages][kStageBlocks * kBlockKeys];
  device::PipelineBarriers<kKeyStages> barriers;
  u32 sums[scoring_threads(kSlabs) / 32];
  RowTable<kHopperLaunchRows> table;
};

template <int kSlabs, int kRingBytes>
struct PortableStorage {
  static constexpr int kRingBlocks = kRingBytes / (kSlabs * device::kSlabBytes);
  static constexpr int kStages = kRingBlocks < kKeyStages ? kRingBlocks : kKeyStages;
  static constexpr int kStageBlocks = kRingBlocks / kStages;

  u8 keys[kStages][kStageBlocks][kSlabs][device::kSlabBytes];
  /// Where a warp's queries pass on their way to its registers.
  device::Words4 staging[kPortableWarps][32];
  KeyScale scales[kStages][kStageBlocks * kBlockKeys];
  u32 sums[kPortableWarps];
  RowTable<kPortableLaunchRows> table;
};

// Filling the scores outside the windows.

inline constexpr int kFillThreads = 256;
inline constexpr int kFillColumns = 32768;

struct FillParams {
  Rows rows;
  Scores scores;
};

// Selection.

inline constexpr int kSelectThreads = 512;
inline constexpr int kSelectWarps = kSelectThreads / 32;
inline constexpr int kPositionBits = 22;
inline constexpr int kDigitBits = 10;
inline constexpr int kBins = 1 << kDigitBits;
/// The scores that a warp compares at a time, and a block.
inline constexpr int kWarpColumns = 1024;
inline constexpr int kBlockColumns = kSelectWarps * kWarpColumns;
/// Neighbouring scores are sampled together, as they share a sector of memory.
inline constexpr int kSampleRun = 8;
inline constexpr int kSampleMultiple = 2048;
inline constexpr float kSampleDeviations = 5;
/// So few candidates are ranked against each other, one in each lane.
inline constexpr u32 kMaxFinalists = 32;
/// Up to here, a few passes over the row take less time than a sample and a list.
inline constexpr int kShortColumns = 4096;
/// Sharing a row costs a few trips to memory, which a shorter one does not repay.
inline constexpr int kMinSharedColumns = 4 * kBlockColumns;

struct alignas(8) Candidate {
  u32 key;
  i32 position;
};

struct SelectParams {
  Rows rows;
  Scores scores;
  device::View<3> picks;
  /// With several parts: a meeting for each row, and room for `capacity` candidates for each block.
  Meeting* meetings;
  Candidate* lists;
  i32 count;  // k
  /// The most blocks that share a row.
  i32 parts;
  /// A multiple of 4.
  i32 capacity;
  /// A multiple of kSampleMultiple, and at most twice the capacity, since the sample lies where the
  /// candidates will.
  i32 samples;
};

/// The bin that holds a wanted rank, and how many values lie above it and in it.
/// Aligned, or the load of it takes in a count that another warp is writing, which racecheck
/// reports.
struct alignas(16) Bucket {
  u32 index;
  u32 above;
  u32 within;
};

/// A block's part of a row. A row's blocks are neighbours, and one with nothing to do has no parts.
struct Task {
  i32 row;
  i32 part;
  i32 parts;
};

/// The candidates' keys follow it, then their positions.
struct alignas(16) SelectStorage {
  u32 bins[kBins + 1];
  /// Of each warp: candidates in even and odd rounds, and what else the block sums.
  u32 counts[3][kSelectWarps];
  Bucket bucket;
  /// Every bit that is set in some candidate's key less the floor.
  u32 spread;
  u32 finalist_count;
  Candidate finalists[kMaxFinalists];
  Candidate last_winner;
  /// The row's first pick, and the block's task. They wait here, as the registers are full of
  /// scores.
  i32* picks;
  Task task;
};

}  // namespace sparsetile::indexer
