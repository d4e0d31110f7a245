#pragma once

// What host plans need to know of the kernels' shared memory.

#include "device/types.h"

namespace sparsetile::device {

// A slab is the unit of every tile: rows of 64 16-bit numbers, whose eight 16-byte pieces are
// swizzled by the row number, as wgmma and the copy engine expect.
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = 128;
inline constexpr int kSlabRows = 64;
inline constexpr int kSlabBytes = kSlabRows * kSlabRowBytes;
inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceColumns = 8;

template <int kStages>
struct PipelineBarriers {
  u64 full[kStages];
  u64 empty[kStages];
};

}  // namespace sparsetile::device
