#pragma once

// Block lists as the host and kernels read them: for each row of blocks, bitmaps and a summary.

#include "device/types.h"

namespace sparsetile::mask {

/// The values of BlockKind.
enum class Kind : u8 { kEmpty, kPartial, kFull };

inline constexpr int kWordColumns = 32;

/// 32 columns of blocks. A full block is also visited, and bits past the last column are 0.
struct alignas(8) BlockBits {
  u32 visited;
  u32 full;
};

/// A row's visited columns lie in `[first, end)`. All are 0 when there is none.
struct alignas(16) RowSpan {
  i32 first;
  i32 end;
  i32 count;
  i32 unused;
};

/// Rows count from a sequence's first query, columns from its first key. Blocks past them are
/// masked. A full block may reach past the lengths.
struct Blocks {
  BlockBits* bits;   // [B | 1, H | 1, rows, words]
  RowSpan* spans;    // [B | 1, H | 1, rows]
  i64 batch_stride;  // in rows; 0 to broadcast
  i64 head_stride;
  i32 rows;
  i32 words;
  i32 row_shift;  // log2 of a block's sides; 0 if there are no lists
  i32 column_shift;
  /// The sequences of a ragged batch share the `rows`, each from `packed_row` on.
  bool packed;
};

/// `q_begin` is the first row of sequence `b` in a flat `q`.
constexpr i64 packed_row(int row_shift, i64 b, i64 q_begin) { return (q_begin >> row_shift) + b; }

/// Where a sequence's row of blocks lies in the lists. `row` is below `blocks.rows`, and holds at
/// least one of the sequence's queries.
constexpr i64 row_of(const Blocks& blocks, i64 b, i64 h, i64 q_begin, i64 row) {
  const i64 first =
      blocks.packed ? packed_row(blocks.row_shift, b, q_begin) : b * blocks.batch_stride;
  return first + h * blocks.head_stride + row;
}

/// Stays within the bitmaps, whatever the memory holds.
constexpr RowSpan span_of(const Blocks& blocks, i64 at) {
  const RowSpan span = blocks.spans[at];
  const bool sane = span.first >= 0 && span.first <= span.end &&
                    span.end <= blocks.words * kWordColumns && span.count >= 0 &&
                    span.count <= span.end - span.first;
  return sane ? span : RowSpan{};
}

constexpr BlockBits bits_of(const Blocks& blocks, i64 at, i64 word) {
  return blocks.bits[at * blocks.words + word];
}

/// `column` is below `blocks.words * kWordColumns`.
constexpr Kind kind_of(const Blocks& blocks, i64 at, i64 column) {
  const BlockBits bits = bits_of(blocks, at, column / kWordColumns);
  const u32 bit = 1U << (column % kWordColumns);
  if ((bits.visited & bit) == 0) return Kind::kEmpty;
  return (bits.full & bit) != 0 ? Kind::kFull : Kind::kPartial;
}

}  // namespace sparsetile::mask
