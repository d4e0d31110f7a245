#pragma once

// Slabs, `kPitch` bytes apart, as operands of one warp's products. `step` counts sixteens of the
// summed dimension, and `first` is where the operand starts in the other.
//
//   Major::kK   sums over the slabs' columns. `first` is a row, and a multiple of 8.
//   Major::kMN  sums over the slabs' rows. `first` is a column, and a multiple of 16.
//
// With Major::kK a step may as well hold 32 e4m3 numbers.

#include "device/ptx/mma.cuh"
#include "device/slab.cuh"

namespace sparsetile::device {

/// As square_address, from this lane's address in the first square.
template <ptx::Major kMajor, int kPitch>
ST_DEVICE u32 square_from(u32 corner, int first, int step) {
  constexpr bool kSumsColumns = kMajor == ptx::Major::kK;
  const u32 row = kSumsColumns ? first : step * kStepDepth;
  const u32 column_step = kSumsColumns ? step : static_cast<u32>(first) / kStepDepth;
  return (corner ^ (column_step % kSlabSteps * 2 * kPieceBytes)) +
         (column_step / kSlabSteps * kPitch + row * kSlabRowBytes);
}

/// The address that this lane passes to move 16 x 16 numbers as four matrices. Its own matrix lies
/// `summed_half` eights along the summed dimension and `other_half` along the other.
template <ptx::Major kMajor, int kPitch>
ST_DEVICE u32 square_address(u32 slabs, int first, int step, int summed_half, int other_half) {
  constexpr bool kSumsColumns = kMajor == ptx::Major::kK;
  // The lane's part is apart from the rest, so that most of a tile's addresses differ by constants.
  // The swizzle is applied last, or a loop would keep each of its four forms in a register.
  const u32 in_square =
      piece_offset((kSumsColumns ? other_half : summed_half) * 8 + lane_index() % 8,
                   kSumsColumns ? summed_half : other_half);
  return square_from<kMajor, kPitch>(slabs + in_square, first, step);
}

template <ptx::Major kMajor, int kPitch>
ST_DEVICE u32 b_address(u32 slabs, int first, int step) {
  return square_address<kMajor, kPitch>(slabs, first, step, lane_index() / 8 % 2,
                                        lane_index() / 16);
}

template <ptx::Major kMajor>
ST_DEVICE void load_square(u32 (&fragment)[4], u32 address) {
  if constexpr (kMajor == ptx::Major::kK) {
    ptx::load_matrices(fragment, address);
  } else {
    ptx::load_transposed_matrices(fragment, address);
  }
}

/// Sixteen rows of a product's left operand.
template <ptx::Major kMajor, int kPitch = kSlabBytes>
ST_DEVICE void load_a(u32 (&a)[4], u32 slabs, int first, int step) {
  load_square<kMajor>(a, square_address<kMajor, kPitch>(slabs, first, step, lane_index() / 16,
                                                        lane_index() / 8 % 2));
}

/// Sixteen columns of a product's right operand.
template <ptx::Major kMajor, int kPitch = kSlabBytes>
ST_DEVICE void load_b(u32 (&b)[4], u32 slabs, int first, int step) {
  load_square<kMajor>(b, b_address<kMajor, kPitch>(slabs, first, step));
}

/// One step of d += a * b, with as many columns of b as d has. `d` and `a` are one tile of 16 rows,
/// or arrays of tiles. Two tiles halve the reads of shared memory, which bound the speed of one.
template <Half kType, ptx::Major kMajorB, int kPitch = kSlabBytes, class Tile, int kCount, class A>
ST_DEVICE void warp_product(Tile (&d)[kCount], const A& a, u32 slabs, int first, int step) {
  constexpr int kSquares =
      (sizeof(Tile) == sizeof(float) ? kCount : sizeof(Tile) / sizeof(float)) / 8;
  u32 addresses[kSquares];
  ST_UNROLL
  for (int j = 0; j < kSquares; ++j) {
    addresses[j] = b_address<kMajorB, kPitch>(slabs, first + j * kStepDepth, step);
  }
  ptx::mma_from_shared<kType, kMajorB>(d, a, addresses);
}

}  // namespace sparsetile::device
