#pragma once

// What Hopper's narrow and wide kernels have in common: roles, buffers and barriers.
//
//   warp 0       planner    draws items and turns their lists into steps
//   warps 1-3    gatherers  one a chunk: picks by cp.async, whole pages and queries by TMA
//   warps 4-7    scorers    queries x keys, softmax, lse
//   warps 8-11   summers    weights x values, out
//
// All roles walk the same sequence of steps, and every step passes through every pipeline:
//
//   queue     planner  -> all others   the Step
//   ring[c]   gatherer -> scorers      chunk c of the keys or queries; released by its last reader
//   handoff   scorers  -> summers      weights and factors; also tells that the rings are full
//
// With FP8 keys, warp 1 gathers all chunks, and warps 2 and 3 are wideners. They, and for the last
// chunk the summers, wait on `landed[c]` and fill ring[c] in the gatherer's place.

#include "mla/kernels/steps.cuh"

namespace sparsetile::mla {

inline constexpr int kWideners = 2;
/// Two warps cannot keep up alone, so the summers widen the chunks from this one on.
inline constexpr int kSummersChunk = 2;
inline constexpr int kScorerBarrier = 1;
inline constexpr int kSummerBarrier = 2;

/// Calls `action` with each chunk from `kFirst` up to, not including, `kEnd` as template argument.
template <int kFirst = 0, int kEnd = kChunks, class Action>
ST_DEVICE void for_chunks(Action action) {
  if constexpr (kFirst < kEnd) {
    action.template operator()<kFirst>();
    for_chunks<kFirst + 1, kEnd>(action);
  }
}

/// How many of the first `columns` columns lie in a chunk, and the slabs that they touch.
constexpr int columns_in_chunk(int columns, int chunk) {
  return clamp(columns - chunk * kChunkColumns, 0, kChunkColumns);
}
constexpr int slabs_in_chunk(int columns, int chunk) {
  return (columns_in_chunk(columns, chunk) + kSlabColumns - 1) / kSlabColumns;
}

/// A block's shared memory. It has no state, so it costs no registers.
template <Storage kStorage>
struct Block : StepQueue<kStorage.control()> {
  using Base = StepQueue<kStorage.control()>;
  using Base::address;
  using Base::at;

  static constexpr u32 kQueries = kStorage.queries();
  static constexpr u32 kWeights = kStorage.weights();
  static constexpr u32 kScratch = kStorage.scratch();
  static constexpr u32 kControl = kStorage.control();

  ST_DEVICE static Control& control() { return *reinterpret_cast<Control*>(at(kControl)); }
  ST_DEVICE static auto handoff() { return Pipeline<1>(control().handoff); }

  template <int kChunk>
  ST_DEVICE static auto ring() {
    return Pipeline<kStorage.stages[kChunk]>(control().rings[kChunk]);
  }

  /// A ring as the gatherer sees it when wideners stand between it and the scorers.
  template <int kChunk>
  ST_DEVICE static auto landing() {
    return Pipeline<kStorage.stages[kChunk]>(control().landed[kChunk],
                                             control().rings[kChunk].empty);
  }

  /// The offset of a step's buffer for a chunk.
  template <int kChunk>
  ST_DEVICE static u32 buffer(u32 step) {
    constexpr u32 kFirst = kStorage.ring(kChunk);
    return kFirst + ring<kChunk>().stage(step) * kChunkBytes;
  }

  template <int kChunk>
  ST_DEVICE static Operand<> operand(u32 step) {
    return Operand<>(address(buffer<kChunk>(step)));
  }

  ST_DEVICE static void init(bool widens) {
    if (ptx::thread_index() == 0) {
      Base::queue().init(1, 3 * kGroupWarps - 1);
      for_chunks([&]<int kChunk>() {
        if (widens) landing<kChunk>().init_full(kWarpThreads);
        const int widening_warps = kChunk < kSummersChunk ? kWideners : kGroupWarps;
        ring<kChunk>().init(widens ? widening_warps : kWarpThreads, kGroupWarps);
      });
      handoff().init(kGroupWarps, kGroupWarps);
      ptx::fence_async_proxy();
    }
    ptx::sync_block();
  }
};

}  // namespace sparsetile::mla
