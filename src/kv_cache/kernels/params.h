#pragma once

// What the host tells the device of a step, and the tables that are worked out from it.
//
// A token's position counts from the start of its sequence. Its place counts only the pages that
// the sequence still holds, and is what attention sees: the two differ by `dropped` behind the
// pages of the sinks. The tokens of a draft tree lie in the order given, and stand at their depth.

#include "mask/kernels/blocks.h"
#include "rope/kernels/spectrum.h"

namespace sparsetile::kv {

inline constexpr int kThreads = 256;
/// The log2 of a side of the block lists' blocks.
inline constexpr int kBlockShift = 7;
inline constexpr i32 kNoWindow = 1 << 30;

/// A token of a draft tree. It and its descendants are those with an entry in `[entry, exit)`.
struct Node {
  i32 depth;
  i32 entry;
  i32 exit;
};

/// One sequence of a step.
struct alignas(16) Entry {
  i32 q_begin;
  i32 queries;
  /// The place of the first new token.
  i32 past;
  i32 window;
  i32 sinks;
  /// Where the pages of the sinks end.
  i32 sink_end;
  i32 dropped;
  /// Behind the sinks, what is taken off a position before it is rotated to.
  i32 rope_shift;
  i32 rope_length;
  /// The part of the sequence's row of the page table that has changed.
  i32 patch_begin;
  i32 patch_end;
  // In words from the start of the message. `tree_at` is 0 without a tree.
  i32 patch_at;
  i32 tree_at;
};

enum SequenceField : u8 {
  kKeys,
  kPast,
  /// Added to a new token's index among its sequence's keys, it gives the token's row of `q`.
  kOrigin,
  kSinkEnd,
  kDropped,
  // Neighbours, as KeyRotation takes them.
  kSinks,
  kPlaceShift,
  kSequenceFields,
};

enum TokenField : u8 {
  kSlot,
  kSequence,
  kRopePosition,
  kPlace,
  /// The last place before the token's window.
  kHorizon,
  kEntry,
  kExit,
  kTokenFields,
};

/// The fixed buffers that a step refills.
struct Tables {
  i32* pages;        // [max_seqs, width]
  i32* q_starts;     // [max_seqs + 1]
  i32* sequences;    // [kSequenceFields, max_seqs]
  i32* tokens;       // [kTokenFields, max_tokens]
  u64* frequencies;  // [frequency_rows, pairs]
  float* radians;    // the same as KeyRotation takes them, or null
  mask::Blocks lists;
  i32 max_seqs;
  i32 max_tokens;
  i32 width;
  i32 page_size;
  /// `max_seqs` if the frequencies go by the length, else 1.
  i32 frequency_rows;

  constexpr i32* field(SequenceField which) const { return sequences + i64{which} * max_seqs; }
  constexpr i32* field(TokenField which) const { return tokens + i64{which} * max_tokens; }
};

struct PrepareParams {
  /// Starts with `count` entries.
  const i32* message;
  i32 count;
  i32 tokens;
  Tables tables;
  /// Without pairs if the cache has no rotary embedding.
  rope::Spectrum spectrum;
};

/// A run of slots within one page.
struct Copy {
  i32 from;
  i32 to;
  i32 slots;
};

/// The keys, or the values, of all layers.
struct Pool {
  u8* data;
  i64 layer_bytes;
  i64 slot_bytes;
};

inline constexpr int kPools = 2;

struct CopyParams {
  Pool from[kPools];
  Pool to[kPools];
  const Copy* copies;
  i32 count;
  i32 layers;
  /// A copy may overwrite what an earlier one has read. All are then of one slot.
  bool in_order;
};

template <class T>
inline constexpr i32 kWordsOf = sizeof(T) / sizeof(i32);

}  // namespace sparsetile::kv
