#pragma once

// What the narrow and the wide kernel have in common: roles, buffers and barriers.
//
//   warp 0       planner    draws items and turns their lists into steps
//   warps 1-3    gatherers  one a chunk: keys by cp.async, queries by TMA
//   warps 4-7    scorers    queries x keys, softmax, lse
//   warps 8-11   summers    weights x values, out
//
// All roles walk the same sequence of steps, and every step passes through every pipeline:
//
//   queue     planner  -> all others   the Step
//   ring[c]   gatherer -> scorers      chunk c of the keys or queries; released by its last reader
//   handoff   scorers  -> summers      weights and factors; also tells that the rings are full

#include "device/pipeline.cuh"
#include "device/slab.cuh"
#include "device/view.cuh"
#include "mla/kernels/storage.h"

namespace sparsetile::mla {

using namespace device;  // NOLINT(google-build-using-namespace): the kernels' vocabulary

inline constexpr int kScorerBarrier = 1;
inline constexpr int kSummerBarrier = 2;

template <Half kTypeArg, int kHeadDimArg, int kValueDimArg, bool kAlignedKeysArg,
          KeyFormat kFormatArg, KeyFormat kExtraFormatArg>
struct Shape {
  static constexpr Half kType = kTypeArg;
  static constexpr int kHeadDim = kHeadDimArg;
  static constexpr int kValueDim = kValueDimArg;
  /// Whether every row of kv is contiguous and starts on a 16-byte boundary.
  static constexpr bool kAlignedKeys = kAlignedKeysArg;
  static constexpr KeyFormat kFormat = kFormatArg;
  static constexpr KeyFormat kExtraFormat = kExtraFormatArg;
};

/// How many of the first `columns` columns lie in a chunk, and the slabs that they touch.
constexpr int columns_in_chunk(int columns, int chunk) {
  return clamp(columns - chunk * kChunkColumns, 0, kChunkColumns);
}
constexpr int slabs_in_chunk(int columns, int chunk) {
  return (columns_in_chunk(columns, chunk) + kSlabColumns - 1) / kSlabColumns;
}

/// A block's shared memory. It has no state, so it costs no registers.
template <Storage kStorage>
struct Block {
  ST_DEVICE static u8* at(u32 offset) { return ptx::shared_memory() + offset; }
  ST_DEVICE static u32 address(u32 offset) { return ptx::shared_address(at(0)) + offset; }

  static constexpr u32 kQueries = kStorage.queries();
  static constexpr u32 kWeights = kStorage.weights();
  static constexpr u32 kScratch = kStorage.scratch();
  static constexpr u32 kControl = kStorage.control();

  ST_DEVICE static Control& control() { return *reinterpret_cast<Control*>(at(kControl)); }
  ST_DEVICE static auto queue() { return Pipeline<kQueueSteps>(control().queue); }
  ST_DEVICE static auto handoff() { return Pipeline<1>(control().handoff); }

  template <int kChunk>
  ST_DEVICE static auto ring() {
    return Pipeline<kStorage.stages[kChunk]>(control().rings[kChunk]);
  }

  /// The offset of a step's buffer for a chunk.
  template <int kChunk>
  ST_DEVICE static u32 buffer(u32 step) {
    constexpr u32 kFirst = kStorage.ring(kChunk);
    return kFirst + ring<kChunk>().stage(step) * kChunkBytes;
  }

  /// Without `uniform`, each wgmma would fetch its descriptor from ordinary registers.
  template <int kChunk>
  ST_DEVICE static Operand<> operand(u32 step) {
    return Operand<>(uniform(address(buffer<kChunk>(step))));
  }

  ST_DEVICE static Step& entry(u32 step) { return control().steps[queue().stage(step)]; }

  /// Waits for a step, and gives its flags.
  ST_DEVICE static u32 await_step(u32 step) {
    queue().wait(step);
    return uniform(entry(step).flags);
  }

  ST_DEVICE static void init() {
    if (ptx::thread_index() == 0) {
      queue().init(1, kChunks + 2 * kGroupWarps);
      ring<0>().init(kWarpThreads, kGroupWarps);
      ring<1>().init(kWarpThreads, kGroupWarps);
      ring<2>().init(kWarpThreads, kGroupWarps);
      handoff().init(kGroupWarps, kGroupWarps);
      ptx::fence_async_proxy();
    }
    ptx::sync_block();
  }
};

}  // namespace sparsetile::mla
