#pragma once

#include "device/tensor_map.h"
#include "device/types.h"

namespace sparsetile::probe {

/// The parameter of every probe: a small kernel that shows what some primitives do.
struct Params {
  device::TensorMap map;
  const u32* in;
  u32* out;
  int arg[8];
};

/// Rows of 64 16-bit numbers under the 128-byte swizzle.
inline constexpr int kSlabBytes = 64 * 128;
/// A's slab, and up to four of B.
inline constexpr int kProductBytes = 5 * kSlabBytes;

constexpr u32 scramble(u32 word) { return (word ^ word >> 15) * 747796405U + 1; }

enum Move : u8 { kLoad, kTransposedLoad, kStore, kTransposedStore };
enum WarpProduct : u8 { kBFloat16FromShared, kFloat16FromRegisters, kE4m3FromRegisters };

/// Where a product takes an operand from, and which of its dimensions is contiguous there.
enum Source : u8 { kKMajor, kMNMajor, kRegisters };

}  // namespace sparsetile::probe
