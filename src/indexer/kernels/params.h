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

/// How the blocks that share a row meet. Both counts start at zero.
struct Meeting {
  u32 candidates;
  u32 arrivals;
};

// Scoring.

/// The rows of one wgmma, and the unit of work.
inline constexpr int kBlockKeys = device::kSlabRows;
/// The columns of one wgmma: the heads of one warpgroup's queries.
inline constexpr int kGroupHeads = 128;
inline constexpr int kKeyStages = 4;
inline constexpr int kMaxKeySlabs = 4;
inline constexpr int kMaxLaunchRows = 2048;

constexpr int scoring_groups(int slabs) { return slabs == kMaxKeySlabs ? 1 : 3; }
constexpr int scoring_threads(int slabs) { return (scoring_groups(slabs) + 1) * 128; }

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
};

/// What every block works out of the launch's rows before it starts.
struct RowTable {
  i32 sequence[kMaxLaunchRows];
  i32 start[kMaxLaunchRows];
  i32 end[kMaxLaunchRows];
  /// The cost of the tiles that start before each row.
  u32 cost_before[kMaxLaunchRows + 1];
};

/// For keys of kSlabs times 128 bytes.
template <int kSlabs>
struct ScoreStorage {
  static constexpr int kGroups = scoring_groups(kSlabs);
  static constexpr int kStageBlocks = kSlabs == 1 ? 4 : 1;

  u8 keys[kKeyStages][kStageBlocks][kSlabs][device::kSlabBytes];
  u8 q[kGroups][kSlabs][kGroupHeads * device::kSlabRowBytes];
  alignas(16) float weights[kGroups][kGroupHeads];
  float scales[kKeyStages][kStageBlocks * kBlockKeys];
  device::PipelineBarriers<kKeyStages> barriers;
  u32 sums[scoring_threads(kSlabs) / 32];
  RowTable table;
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
inline constexpr int kPositionBits = 22;
inline constexpr int kDigitBits = 11;
/// Neighbouring scores that are sampled together, as they share a sector of memory.
inline constexpr int kSampleRun = 8;
inline constexpr int kBitmapWords = 4096;

struct alignas(8) Candidate {
  float score;
  i32 position;
};

struct SelectParams {
  Rows rows;
  Scores scores;
  device::View<3> picks;
  /// With several parts: one meeting, and room for `capacity` candidates, a row.
  Meeting* meetings;
  Candidate* lists;
  i32 count;  // k
  /// The blocks that share a row.
  i32 parts;
  i32 capacity;
  /// At most twice the capacity, since the sample lies where the candidates will.
  i32 samples;
};

/// The candidates follow it.
struct alignas(16) SelectStorage {
  /// A digit's histogram, and later a bitmap of the picks.
  u32 words[kBitmapWords];
  u32 sums[kSelectThreads / 32];
  u32 candidates;
  // The bucket that holds the wanted rank.
  u32 digit;
  u32 above;
  u32 within;
};

/// The sample's score of this rank has at least `k` of the `length` scores at or above it, unless
/// the sample is five standard deviations off.
constexpr i32 sample_rank(i32 k, i32 samples, i32 length) {
  const auto mean = static_cast<i32>(static_cast<float>(k) * samples / length) + 1;
  i32 deviation = 0;
  for (i32 bit = 256; bit > 0; bit /= 2) {
    if ((deviation + bit) * (deviation + bit) <= mean) deviation += bit;
  }
  return mean + 5 * deviation + 5;
}

}  // namespace sparsetile::indexer
