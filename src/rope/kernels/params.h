#pragma once

#include "device/divisor.h"
#include "device/view.h"
#include "rope/kernels/spectrum.h"
#include "rope/kernels/turns.h"

namespace sparsetile::rope {

inline constexpr int kThreads = 128;
/// The numbers that a thread takes at once from aligned rows.
inline constexpr int kWideChunk = 8;

/// One tensor's way from `[rows, heads, columns]` to another such.
struct Part {
  device::View<3> source;
  device::View<3> target;
  /// The row of each token. Null where that is its own number.
  const i32* source_rows;
  const i32* target_rows;
  /// One a head, if either side is e4m3: a value is `e4m3 * scale`.
  const float* scales;
  /// 0 for a part that is not used.
  i32 heads;
  i32 columns;
  bool rotates;
};

inline constexpr int kParts = 3;

/// Copies up to three tensors, a token at a time, rotating and converting them on the way.
struct Move {
  Part parts[kParts];
  i32 tokens;
  /// If set, the tokens from this many on are padding, and are left alone.
  const i32* real_tokens;
  Pairing pairing;
  /// `[tokens]`, if a part rotates.
  device::View<1> positions;
};

/// How a token's work is dealt to threads. An item is two chunks of one head.
struct Items {
  device::Divisor of_head[kParts];
  /// Where each part's items end.
  i32 ends[kParts];
  /// Blocks for each token.
  i32 blocks;
  bool wide;
};

/// Token `t` has the frequencies from `table[sequences[t] * stride]` on.
struct FrequencyTable {
  const u64* table;
  const i32* sequences;
  i32 stride;
};

struct MoveParams {
  Move move;
  Items items;
  FrequencyTable frequencies;
};

struct ApplyParams {
  Move move;
  Items items;
  Spectrum spectrum;
  /// Negative for the largest position plus 1.
  i64 length;
};

struct Shared {
  Phase phases[kMaxPairs];
  u64 frequencies[kMaxPairs];
  i64 longest[kThreads];
};

}  // namespace sparsetile::rope
