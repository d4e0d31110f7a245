#pragma once

// The loop that sums each token's rows, as its callers on the CPU and the GPU see it. A policy says
// where the rows are:
//
//   Target target(i64 token) const;
//   Source source(i64 token, int k) const;  // k < ReduceShape::sources
//
// A sum begins at `ReduceShape::start`, takes one float32 fused multiply-add for each source in
// ascending `k`, and is rounded once. A token without sources gets zeros. A NaN is 0x7FFF.

#include "core/arithmetic.h"
#include "device/types.h"

namespace sparsetile::moe {

struct Source {
  /// Null for an absent source.
  const void* row = nullptr;
  float weight = 1;
  /// Elements from one column to the next.
  i64 step = 1;
};

struct Target {
  /// Null skips the token.
  void* row = nullptr;
  i64 step = 1;
};

struct ReduceShape {
  i64 tokens = 0;
  i64 width = 0;
  int sources = 0;
  /// From -0, a first source of weight 1 is taken as it is, the sign of its zeros too.
  float start = 0;
};

/// How a kernel moves rows. All but kElements need steps of 1, and addresses and row sizes that are
/// multiples of 16 bytes.
enum class ReducePath : u8 {
  kStaged,       // bulk copies through shared memory, both ways
  kVectors,      // 16-byte loads
  kElements,     // 2-byte loads
  kStagedLoads,  // as kStaged, but sums leave from registers, which spares shared memory's
                 // bandwidth
};

constexpr ReducePath reduce_path(int architecture, bool aligned) {
  if (!aligned) return ReducePath::kElements;
  // Of the cards with bulk copies, these have the shared memory for the stages.
  return architecture == 90 || architecture == 100 ? ReducePath::kStaged : ReducePath::kVectors;
}

/// A warp's load or store of 16 bytes a lane.
inline constexpr int kWarpVectorBytes = 512;
inline constexpr int kStagedVectors = 7;
/// More is no better: with a fourth for each warp, 8 multiprocessors took over 10% longer.
inline constexpr int kStages = 3;

/// The warps that keep a multiprocessor busy. Fewer work too.
constexpr int reduce_warps(ReducePath /*path*/) { return 16; }

/// The shared memory that each of them needs, on a 128-byte boundary.
constexpr int reduce_warp_bytes(ReducePath path) {
  const bool staged = path == ReducePath::kStaged || path == ReducePath::kStagedLoads;
  return staged ? (kStages + 1) * kStagedVectors * kWarpVectorBytes + 128 : 0;
}

}  // namespace sparsetile::moe
