#pragma once

#include "mask/kernels/batch.h"
#include "mask/kernels/blocks.h"
#include "mask/kernels/captures.h"

namespace sparsetile::mask {

inline constexpr int kBuildThreads = 32 * kWordColumns;

/// The sequences and heads whose rows are worked out. Where that is one for many, it is copied.
struct Planes {
  i32 batch;
  i32 heads;
  i32 batch_copies;
  i32 head_copies;
};

/// Where copy `copy` of the row at `at` goes.
constexpr i64 copy_of(const Blocks& blocks, const Planes& planes, i64 at, u32 copy) {
  return at + copy / planes.head_copies * blocks.batch_stride +
         copy % planes.head_copies * blocks.head_stride;
}

/// Kinds of blocks that the caller gives, one byte each.
struct GivenBlocks {
  device::View<4> bytes;
  /// What 2 stands for, and what any other byte but 0 does.
  Kind two;
  Kind other;

  constexpr Kind kind(i64 b, i64 h, i64 row, i64 column) const {
    const u8 byte =
        static_cast<const u8*>(bytes.data)[b * bytes.strides[0] + h * bytes.strides[1] +
                                           row * bytes.strides[2] + column * bytes.strides[3]];
    return byte == 0 ? Kind::kEmpty : byte == 2 ? two : other;
  }
};

/// Adds a word of a row's bitmap to its summary. Words come in order.
constexpr void extend(RowSpan& span, i32 word, u32 visited) {
  if (visited == 0) return;
  const auto count_bits = [](u32 bits) {
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return static_cast<i32>(((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24);
  };
  u32 up_to_highest = visited;
  for (int shift = 1; shift < kWordColumns; shift *= 2) up_to_highest |= up_to_highest >> shift;
  if (span.count == 0) span.first = word * kWordColumns + count_bits(~visited & (visited - 1));
  span.end = word * kWordColumns + count_bits(up_to_highest);
  span.count += count_bits(visited);
}

struct BuildShared {
  Kind kinds[2][kWordColumns];  // by the word's parity
  i32 extremes[2][kWordColumns];
};

struct BuildParams {
  Blocks blocks;
  Planes planes;
  DeviceBatch batch;
  GivenBlocks given;
  Captures captures;
};

}  // namespace sparsetile::mask
