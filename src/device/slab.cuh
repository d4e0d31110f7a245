#pragma once

// Slabs in shared memory (see shared_layout.h): as wgmma operands, and to and from the fragments
// that a warpgroup holds. In a 64-row accumulator, element 4 * j + 2 * half + i of a thread is row
// fragment_row(half), column 8 * j + fragment_column() + i.

#include "device/ptx/math.cuh"
#include "device/ptx/matrix.cuh"
#include "device/shared_layout.h"
#include "device/warp.cuh"

namespace sparsetile::device {

/// Columns (or rows) that one wgmma sums over.
inline constexpr int kStepDepth = 16;
inline constexpr int kSlabSteps = kSlabColumns / kStepDepth;
inline constexpr int kWarpRows = kSlabRows / kGroupWarps;

ST_DEVICE u32 piece_offset(int row, int piece) {
  return row * kSlabRowBytes + (piece ^ (row % 8)) * kPieceBytes;
}

/// Consecutive slabs, `kPitch` bytes apart, as a wgmma operand.
template <int kPitch = kSlabBytes>
class Operand {
 public:
  ST_DEVICE explicit Operand(u32 address)
      : low_(((address & 0x3FFFF) >> 4) | (kPitch >> 4 << 16)) {}

  /// The operand that starts `bytes` later.
  ST_DEVICE Operand after(u32 bytes) const {
    Operand later = *this;
    later.low_ += bytes >> 4;
    return later;
  }

  /// All rows, summed over the `step`th 16 columns (Major::kK).
  ST_DEVICE u64 columns(int step) const {
    return at(step / kSlabSteps * kPitch + step % kSlabSteps * kStepDepth * 2);
  }

  /// The columns from `slab` on, summed over the `step`th 16 rows (Major::kMN).
  ST_DEVICE u64 rows(int step, int slab = 0) const {
    return at(slab * kPitch + step * kStepDepth * kSlabRowBytes);
  }

 private:
  ST_DEVICE u64 at(int offset) const {
    constexpr u64 kSwizzle128 = u64{1} << 62;
    constexpr u64 kEightRowsApart = u64{8 * kSlabRowBytes >> 4} << 32;
    return kSwizzle128 | kEightRowsApart | (low_ + (offset >> 4));
  }

  u32 low_;
};

ST_DEVICE int fragment_row(int half) {
  return warp_in_group() * kWarpRows + half * 8 + lane_index() / 4;
}
ST_DEVICE int fragment_column() { return lane_index() % 4 * 2; }

/// The row address that this lane passes to move its warp's 16 rows of the `step`th 16 columns.
ST_DEVICE u32 fragment_address(u32 slabs, int step) {
  const u32 first =
      piece_offset(warp_in_group() * kWarpRows + lane_index() % 16, lane_index() / 16);
  return slabs + step / kSlabSteps * kSlabBytes + (first ^ (step % kSlabSteps * 2 * kPieceBytes));
}

/// Rounds the `step`th 16 columns of an accumulator into an operand fragment.
template <Half kType, int kCount>
ST_DEVICE void pack_fragment(u32 (&fragment)[4], const float (&values)[kCount], int step) {
  ST_UNROLL
  for (int i = 0; i < 4; ++i) {
    fragment[i] = ptx::pack<kType>(values[8 * step + 2 * i], values[8 * step + 2 * i + 1]);
  }
}

/// Rounds an accumulator into slabs. Each warp writes its own 16 rows.
template <Half kType, int kCount>
ST_DEVICE void store_accumulator(u32 slabs, const float (&values)[kCount]) {
  ST_UNROLL
  for (int step = 0; step < kCount / 8; ++step) {
    u32 fragment[4];
    pack_fragment<kType>(fragment, values, step);
    ptx::store_matrices(fragment_address(slabs, step), fragment);
  }
}

/// Rounds an accumulator into one slab whose rows are the accumulator's columns.
template <Half kType, int kCount>
ST_DEVICE void store_accumulator_transposed(u32 slab, const float (&values)[kCount]) {
  const u32 first =
      slab + piece_offset(lane_index() % 8, warp_in_group() * 2 + lane_index() / 8 % 2);
  ST_UNROLL
  for (int j = 0; j < kCount / 4; ++j) {
    const u32 matrices[2] = {ptx::pack<kType>(values[4 * j], values[4 * j + 1]),
                             ptx::pack<kType>(values[4 * j + 2], values[4 * j + 3])};
    ptx::store_transposed_matrices(first + j * 8 * kSlabRowBytes, matrices);
  }
}

template <int kCount>
ST_DEVICE void clear(float (&values)[kCount]) {
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = 0;
}

template <int kCount>
ST_DEVICE void scale_rows(float (&values)[kCount], const float (&factors)[2]) {
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] *= factors[i / 2 % 2];
}

/// Which of a thread's columns accumulator element `i` lies in, and that column's number.
constexpr int column_slot(int i) { return i / 4 * 2 + i % 2; }
ST_DEVICE int slot_column(int slot) { return slot / 2 * 8 + fragment_column() + slot % 2; }

template <int kCount>
ST_DEVICE void scale_columns(float (&values)[kCount], const float (&factors)[kCount / 2]) {
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] *= factors[column_slot(i)];
}

/// Copies kBytes with kThreads threads, of which this is number `thread`.
template <int kBytes, int kThreads>
ST_DEVICE void copy_shared(u8* target, const u8* source, int thread) {
  constexpr int kPieces = kBytes / kPieceBytes;
  ST_UNROLL
  for (int first = 0; first < kPieces; first += kThreads) {
    if (kPieces % kThreads == 0 || first + thread < kPieces) {
      reinterpret_cast<Words4*>(target)[first + thread] =
          reinterpret_cast<const Words4*>(source)[first + thread];
    }
  }
}

}  // namespace sparsetile::device
