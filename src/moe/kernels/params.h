#pragma once

// What the host and the kernels of dispatch and combine share. docs/moe-kernels.md has the scheme.

#include "device/divisor.h"
#include "device/view.h"
#include "moe/kernels/protocol.h"
#include "moe/kernels/reduce.h"

namespace sparsetile::moe {

/// A thread for each peer, and a lane for each of a token's experts.
inline constexpr int kStepThreads = kMaxRanks;
inline constexpr int kStepWarps = kStepThreads / 32;
inline constexpr int kMaxTopK = 32;
/// Shared memory holds a count for each source and local expert.
inline constexpr int kMaxSourceCounts = 16384;
/// And when routing, one for each expert and each warp that takes part.
inline constexpr int kMaxWarpCounts = 12288;

/// Says which call some rows belong to. On a crossing it lies just before them. Like a Manifest it
/// has no padding, which a kernel would copy byte by byte.
struct alignas(32) Stamp {
  u64 step;
  /// Of a combine: the step at which its dispatch began.
  u64 dispatch;
  Fault fault;
  u64 unused = 0;
};

/// What the blocks of one kernel count together.
enum Tally : u8 { kRankSums, kNodeSums, kCrossings, kTallies };

struct ByteCounts {
  i64 payload;
  i64 wire;
};

/// The start of a window. Every rank runs the same kernels in the same order, each a step.
struct Control {
  u64 step;
  /// The last steps of the last calls. A peer that has passed one no longer reads its buffers.
  u64 dispatch_end;
  u64 combine_end;
  /// The bits of a fatal Fault. Peers write it too.
  u64 failure;
  /// The call that is running, or 0.
  u32 lock;
  /// Whether the last dispatch failed, and no combine has followed it.
  u32 owes_combine;
  ByteCounts dispatch_bytes;
  ByteCounts combine_bytes;
  alignas(128) u32 finished_blocks;
  u32 tallies[kTallies];
  /// Written by each peer: twice its steps, plus 1 if its stream goes on with an exchange.
  alignas(128) u64 progress[kMaxRanks];
  /// Written by each peer as a combine begins.
  Stamp notes[kMaxRanks];
};

/// Host memory: the bits of the first Fault of each kind.
struct Status {
  u64 fatal;
  u64 passing;
};

/// A source's routing for one dispatch. Its counts and entries follow, as GroupShape says.
struct alignas(32) Manifest {
  u64 step;
  Fault refusal;
  i64 tokens;
  /// A Cargo.
  i64 cargo;
};

/// One of a token's `top_k` experts.
struct alignas(16) Entry {
  Seat seat;
  /// How many of the source's entries before this one have the same expert.
  u32 order;
  float weight;
  /// The token's row in its round, on the way to the expert's node and back.
  u32 position;
};

/// Another rank, or this one, as this rank's kernels see it.
struct Peer {
  /// Null if its window is not mapped.
  Control* control;
  /// Where its manifest, and then its ring of rows, arrive on this node.
  u8* lane;
  /// The ring, at its forwarder, for this rank's sums for it.
  u8* rank_sums;
  /// Where this node's sums for it go. Null unless this rank is its forwarder.
  u8* node_sums;
  /// Its lane's number, or -1 likewise.
  i32 lane_index;
  /// Its experts' places. Counts are kept by place, so that a rank's are together.
  i32 first_place;
  i32 experts;
};

/// The way to one node.
struct Outbox {
  /// A lane there, or a local one that an exchange sends.
  u8* lane;
  i32 forwarder;
  bool is_exchanged;
};

struct alignas(16) ExpertAddress {
  /// Of the outbox to its node.
  u8* lane;
  Seat seat;
  i32 place;
};

/// What is fixed when the group is made.
struct GroupShape {
  Control* control;
  Status* status;
  const Peer* peers;               // [ranks]
  const Outbox* outboxes;          // [nodes]
  const ExpertAddress* addresses;  // [experts]
  const i32* lane_sources;         // [lanes]
  u64 timeout_nanoseconds;
  /// How much longer to wait for a rank that may itself be waiting in an exchange.
  u64 grace_nanoseconds;
  u32 signature;
  int rank, ranks, node, nodes, members, home, lanes;
  int experts, local_experts, top_k, hidden;
  int max_tokens, round_tokens, rounds, slots;
  device::Divisor by_ranks, by_top_k, by_round_tokens;
  i64 capacity;
  /// 0 if the group has too few scales to turn them in a kernel of their own.
  int scale_row_words;
  /// Whether rows to other nodes lie close together, for exchanges of exact sizes.
  bool compacts;
  // From the start of a lane. Between the counts and the entries lie the rows that cross to each
  // node, `[rounds, nodes]`, if the group compacts.
  i64 entries_at, rows_at, slot_bytes;

  constexpr i64 crossings_at() const { return sizeof(Manifest) + i64{4} * experts; }
  constexpr i64 entries_end(int tokens) const {
    return entries_at + i64{sizeof(Entry)} * tokens * top_k;
  }
  /// What a kernel writes of a manifest.
  constexpr i64 manifest_bytes(int tokens) const {
    return crossings_at() + entries_end(tokens) - entries_at;
  }
  constexpr i64 ring_at(int round) const { return rows_at + round % slots * slot_bytes; }
  constexpr int tokens_in(int round, int tokens) const {
    const int left = tokens - round * round_tokens;
    return left < 0 ? 0 : (left < round_tokens ? left : round_tokens);
  }
};

/// Combine's three sums: of an expert rank's rows, of a node's, and of all nodes'.
enum class Level : u8 { kRank, kNode, kToken };

/// The routes of a dispatch, in words. After a header, each round has a list for each level, of
/// records: a rank and a row for the sum, then a row and a weight for each term.
struct RouteLayout {
  enum Word : u8 { kSignature, kDispatch, kFailed, kTokens, kRows, kHeaderWords };

  static constexpr int kSectorWords = 8;

  const GroupShape& shape;

  constexpr int record_words() const { return 2 + 2 * shape.top_k; }
  constexpr i64 records(Level level) const {
    const int lists = level == Level::kRank ? shape.ranks : level == Level::kNode ? shape.lanes : 1;
    return i64{lists} * shape.round_tokens;
  }
  constexpr i64 tallies_at(int round) const { return kHeaderWords + i64{round} * kTallies; }
  /// The host's copy of the sizes of exchanges: `[rounds, nodes + lanes]`.
  constexpr i64 sizes_at() const { return tallies_at(shape.rounds); }
  constexpr i64 size_count() const { return i64{shape.rounds} * (shape.nodes + shape.lanes); }
  constexpr i64 list_at(int round, Level level) const {
    const int before = level == Level::kRank   ? 0
                       : level == Level::kNode ? shape.ranks
                                               : shape.ranks + shape.lanes;
    const i64 lists = i64{round} * (shape.ranks + shape.lanes + 1) + before;
    return sizes_at() + size_count() + lists * shape.round_tokens * record_words();
  }
  /// Room for scales before they are turned, which start on the next sector.
  constexpr i64 scales_at() const { return list_at(shape.rounds, Level::kRank); }
  constexpr i64 words() const {
    return scales_at() + kSectorWords + shape.capacity * shape.scale_row_words;
  }
};

/// What a kernel's peers must have finished before it begins.
enum class Wait : u8 { kNothing, kLag, kLastDispatch, kLastCombine };

struct StepOrders {
  Wait wait = Wait::kLag;
  /// They may be this many steps behind.
  int lag = 0;
  /// Ranks of other nodes count too, whose progress their forwarders relay.
  bool waits_for_all = false;
  bool before_exchange = false;
  bool in_combine = false;
  bool opens_call = false;
  bool closes_call = false;
  u32 call = 0;
  /// The steps of this call before this one.
  int position = 0;
  /// A rank that the host has waited for in vain, or -1.
  int missing = -1;
};

/// What a kernel adds to the bytes on the wire.
struct WireCost {
  i64 fixed = 0;
  i64 per_row = 0;
};

struct SendParams {
  GroupShape shape;
  StepOrders orders;
  int round;
  bool writes_manifest;
  /// Only a launch that packs is a step.
  bool packs;
  bool relays;
  Cargo cargo;
  WireRow format;
  Fault refusal;
  int tokens;
  /// Whether `x` can be read 16 bytes at a time.
  bool aligned;
  device::View<2> x, scales, tags, ids, weights;
  WireCost cost;
};

/// The rows' scales, in blocks of rows.
struct ScaleView {
  device::View<3> view;
  u32 block_rows;

  constexpr u32* address(u32 row, int column) const {
    return static_cast<u32*>(view.data) + row / block_rows * view.strides[0] +
           row % block_rows * view.strides[1] + column * view.strides[2];
  }
};

struct ReceiveParams {
  GroupShape shape;
  StepOrders orders;
  int round;
  Cargo cargo;
  WireRow format;
  /// If so there are no results, and the host has thrown.
  bool refused;
  bool checks_overflow;
  Shelves shelves;
  /// The start of a row that can be written 16 bytes at a time.
  int vector_bytes;
  u8* rows;
  i64 row_bytes;
  ScaleView scales;
  device::View<2> tags;
  device::View<1> starts, ends;
  i32* routes;
};

struct TurnParams {
  /// Row-major scales, `count` in each row of `row_words`.
  const u32* arrived;
  int row_words;
  int count;
  ScaleView scales;
  device::View<1> starts, ends;
  int experts;
  u32 capacity;
};

/// Rows of 16-bit numbers.
struct RowSpan {
  u8* start = nullptr;
  i64 count = 0;
  i64 row_bytes = 0;
  i64 step = 1;
};

struct SumParams {
  GroupShape shape;
  StepOrders orders;
  int round;
  Level level;
  /// Whether the sums are the call's results. With one node, those of Level::kNode are.
  bool is_last;
  Fault refusal;
  const i32* routes;
  /// The rows of the call's `expert_rows` and `out`.
  i64 expert_rows, tokens;
  RowSpan terms;
  /// This round's part of `out`.
  RowSpan out;
  WireRow format;
  WireCost cost;
};

/// Shared memory that every kernel starts with.
struct alignas(128) StepScratch {
  u64 faults[kStepWarps];
  u32 sums[kStepWarps];
};

struct ReceiveScratch {
  StepScratch step;
  const u8* lanes[kMaxRanks];
  i32 tokens[kMaxRanks];
};

constexpr int route_warps(int experts) {
  return kMaxWarpCounts / experts < kStepWarps ? kMaxWarpCounts / experts : kStepWarps;
}

constexpr int sum_warps(ReducePath path) {
  return reduce_warps(path) < kStepWarps ? reduce_warps(path) : kStepWarps;
}

}  // namespace sparsetile::moe
