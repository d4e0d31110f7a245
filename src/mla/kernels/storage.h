#pragma once

// The shared memory of the sparse MLA kernels, known to host and device.

#include "device/shared_layout.h"
#include "mla/kernels/params.h"

namespace sparsetile::mla {

// A tile's 576 columns are three chunks of three slabs. Each chunk has a ring and a warp of its
// own.
inline constexpr int kChunks = 3;
inline constexpr int kChunkSlabs = 3;
inline constexpr int kChunkColumns = kChunkSlabs * device::kSlabColumns;
inline constexpr int kChunkBytes = kChunkSlabs * device::kSlabBytes;
inline constexpr int kMaxStages = 3;
inline constexpr int kQueueSteps = 6;

struct Item {
  i32 batch;
  i32 query;  // the first
  u16 group;
  u16 head;  // the first, within the group
};

struct Place {
  i32 sequence;  // negative for a padding row
  i32 position;
  i32 queries;  // of the sequence
};

struct Finished {
  Item item;
  /// The slot for its sums, or kWholeItem.
  i32 partial;
};

/// What every role does next. A step is a tile of keys, or else a boundary between items.
struct alignas(16) Step {
  static constexpr u32 kKeys = 1;
  /// With kKeys: some query does not see some key.
  static constexpr u32 kMasked = 2;
  /// With kKeys: the rows are of the second source.
  static constexpr u32 kExtra = 4;
  /// The step's buffers take the results of `finished`.
  static constexpr u32 kFinish = 8;
  /// Other blocks have the rest of `finished`, so its sums are left for the join.
  static constexpr u32 kSuspend = 16;
  /// The step's buffers bring the queries of `item`. A boundary without it is the last step.
  static constexpr u32 kStart = 32;

  i32 rows[kTileKeys];  // of kv; negative for none
  union {
    u32 masks[kMaxTileQueries][2];  // a bit for each key that the query sees
    Finished finished;
  };
  u32 flags;
  Item item;
};

/// An item, and the block's part of it: from `begin` to `end` of its cost.
struct Assignment {
  Item item;
  i32 index;
  i32 partial;
  i32 begin;
  i32 end;
  Place place;
};

struct Schedule {
  Step steps[kQueueSteps];
  Assignment assignment;
  device::PipelineBarriers<kQueueSteps> queue;
};

struct Control {
  Schedule schedule;
  /// What each row's sums are multiplied by: before a tile's weights, or to finish.
  float factors[kWideRows];
  device::PipelineBarriers<kMaxStages> rings[kChunks];
  device::PipelineBarriers<1> handoff;
  u64 landed[kChunks][kMaxStages];
};

/// Byte offsets: the rings, the resident queries, the weights, a kernel's own scratch, the Control.
struct Storage {
  int stages[kChunks];
  int query_bytes;
  int weight_bytes;
  int scratch_bytes;

  constexpr int ring(int chunk) const {
    int earlier = 0;
    for (int c = 0; c < chunk; ++c) earlier += stages[c];
    return earlier * kChunkBytes;
  }
  constexpr int queries() const { return ring(kChunks); }
  constexpr int weights() const { return queries() + query_bytes; }
  constexpr int scratch() const { return weights() + weight_bytes; }
  constexpr int control() const { return scratch() + scratch_bytes; }
  constexpr int bytes() const { return control() + static_cast<int>(sizeof(Control)); }
};

/// The last chunk is read last and released first, so two stages serve it.
constexpr Storage wide_storage() { return {{3, 3, 2}, kChunkBytes, device::kSlabBytes, 0}; }

/// Where the narrow kernel's four warps pool their shares of each head's softmax.
struct NarrowScratch {
  static constexpr int kMaxHeads = 32;
  float peaks[4][kMaxHeads];
  float sums[4][kMaxHeads];
  float references[kMaxHeads];
};

constexpr Storage narrow_storage(int heads) {
  const int slab_bytes = heads * device::kSlabRowBytes;
  return {{3, heads <= 24 ? 3 : 2, 2},
          kChunks * kChunkSlabs * slab_bytes,
          slab_bytes,
          sizeof(NarrowScratch)};
}

// The portable kernel takes a tile in slices, and its rows in the tiles of one mma.
inline constexpr int kSliceKeys = 16;
inline constexpr int kSliceSlabBytes = kSliceKeys * device::kSlabRowBytes;
inline constexpr int kMmaRows = 16;
/// The queries of more rows fit neither three warps' registers nor 99 KB beside the keys.
inline constexpr int kPortableWideRows = 32;

/// Widening is a turn's longest chain, so it gets more warps where the registers allow.
constexpr int portable_loaders(int rows, bool widens) { return widens && rows <= kMmaRows ? 8 : 4; }
constexpr int portable_threads(int rows, bool widens) {
  return (8 + portable_loaders(rows, widens)) * 32;
}

/// Byte offsets in the portable kernel: the ring of slices, two exchanges, the Schedule.
struct PortableStorage {
  /// Each turn in the ring may be a step of its own.
  static constexpr int kMostStages = kQueueSteps;
  static constexpr int kLeastStages = 4;

  int rows;
  int head_dim;
  int stages;

  constexpr int slabs() const {
    return (head_dim + device::kSlabColumns - 1) / device::kSlabColumns;
  }
  constexpr int stage_bytes() const { return slabs() * kSliceSlabBytes; }
  constexpr int exchanges() const { return stages * stage_bytes(); }
  /// A slice's scores over each chunk.
  constexpr int exchange_bytes() const { return kChunks * rows * kSliceKeys * 4; }
  constexpr int schedule() const { return exchanges() + 2 * exchange_bytes(); }
  constexpr int bytes() const { return schedule() + static_cast<int>(sizeof(Schedule)); }
};

/// With as many stages as fit.
constexpr PortableStorage portable_storage(int rows, int head_dim, int shared_bytes) {
  PortableStorage storage{(rows + kMmaRows - 1) / kMmaRows * kMmaRows, head_dim,
                          PortableStorage::kMostStages};
  while (storage.bytes() > shared_bytes && storage.stages > PortableStorage::kLeastStages)
    --storage.stages;
  return storage;
}

/// A word of the union's bitmap, and the number of bits set in the words before it.
struct alignas(8) UnionWord {
  u32 bits;
  u32 before;
};

/// Byte offsets: the bitmap, the masks, the scratch of block-wide sums.
struct UnionStorage {
  i64 keys;
  i64 tile_queries;
  i64 capacity;

  constexpr i64 bitmap_words() const { return (keys + 31) / 32; }
  constexpr i64 mask_words() const { return tile_queries * capacity / 32; }
  constexpr i64 masks() const { return bitmap_words() * static_cast<i64>(sizeof(UnionWord)); }
  constexpr i64 scratch() const { return masks() + mask_words() * 4; }
  constexpr i64 bytes() const { return scratch() + i64{kUnionThreads} / 32 * 4; }
};

}  // namespace sparsetile::mla
