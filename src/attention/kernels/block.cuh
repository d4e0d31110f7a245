#pragma once

// The attention kernel's roles, buffers and barriers.
//
//   warp 0       planner    draws items and turns their rows of the mask into steps
//   warps 1-3    loaders    one each for queries, keys and values
//   warps 4-11   consumers  strips of 16 rows: scores, softmax, sums, results
//
// All roles walk the same sequence of steps, which runs on from one item to the next:
//
//   queue     planner  -> all others   the Step
//   queries   loader   -> consumers    once an item
//   keys      loader   -> consumers    once a step
//   values    loader   -> consumers    once a step
//
// Where keys are e4m3 or must be rotated, warp 1 is the only loader, and warps 2 and 3 are
// converters. They wait for a tile to land, change it in place, and publish it to the consumers.

#include "attention/kernels/tiles.h"
#include "device/pipeline.cuh"
#include "device/slab.cuh"
#include "device/view.cuh"
#include "mask/kernels/range.h"

namespace sparsetile::attn {

using namespace device;  // NOLINT(google-build-using-namespace): the kernels' vocabulary

struct NoFunctions {
  static constexpr bool kHasMask = false;
  static constexpr bool kHasScore = false;
};

/// A consumer's warp, from 0.
ST_DEVICE int consumer_warp() { return (ptx::thread_index() >> 5) - kGroupWarps; }

/// One variant with its shared memory. It has no state, so it costs no registers.
template <Half kTypeArg, Tiles kTilesArg, Scaling kScalingArg, class FunctionsArg,
          KeyForm kForm = KeyForm{}>
struct Block {
  static constexpr Half kType = kTypeArg;
  static constexpr Scaling kScaling = kScalingArg;
  using Functions = FunctionsArg;

  static constexpr bool kWidens = kForm.e4m3;
  static constexpr bool kRotates = kForm.rotated;
  static constexpr bool kConverts = kWidens || kRotates;

  static constexpr int kRows = kTilesArg.rows;
  static constexpr int kConsumerWarps = kTilesArg.warps();
  static constexpr bool kStagesInQueries = kTilesArg.stages_in_queries;
  static constexpr int kDepth = kTilesArg.depth;
  static constexpr int kWidth = kTilesArg.width;
  static constexpr int kKeys = kTilesArg.keys;
  static constexpr int kDepthSlabs = kTilesArg.depth_slabs();
  static constexpr int kWidthSlabs = kTilesArg.width_slabs();

  ST_DEVICE static u8* at(u32 offset) { return ptx::shared_memory() + offset; }
  ST_DEVICE static u32 address(u32 offset) { return ptx::shared_address(at(0)) + offset; }

  // Offsets of buffers.

  /// A slab for each consumer, of which each warp has its own rows.
  ST_DEVICE static u32 staging() {
    constexpr u32 kFirst = kTilesArg.staging_at();
    return kFirst + (consumer_warp() >> 2) * kSlabBytes;
  }

  ST_DEVICE static u32 query_buffer(u32 item) {
    constexpr u32 kBytes = kTilesArg.query_bytes();
    return queries().stage(item) * kBytes;
  }

  ST_DEVICE static u32 key_buffer(u32 step) {
    constexpr u32 kFirst = kTilesArg.keys_at();
    constexpr u32 kBytes = kTilesArg.key_bytes();
    return kFirst + keys().stage(step) * kBytes;
  }

  ST_DEVICE static u32 value_buffer(u32 step) {
    constexpr u32 kFirst = kTilesArg.values_at();
    constexpr u32 kBytes = kTilesArg.value_bytes();
    return kFirst + values().stage(step) * kBytes;
  }

  /// This converter's own.
  ST_DEVICE static float* frequencies() {
    constexpr u32 kFirst = kTilesArg.frequencies_at();
    return reinterpret_cast<float*>(at(kFirst)) +
           ptx::thread_index() / kWarpThreads % kConverters * (kDepth / 2);
  }

  ST_DEVICE static Control& control() {
    constexpr u32 kControl = kTilesArg.control_at();
    return *reinterpret_cast<Control*>(at(kControl));
  }

  ST_DEVICE static auto queue() { return Pipeline<kQueueSteps>(control().queue); }
  ST_DEVICE static auto queries() { return Pipeline<kTilesArg.query_stages>(control().queries); }
  ST_DEVICE static auto keys() { return Pipeline<kTilesArg.key_stages>(control().keys); }
  ST_DEVICE static auto values() { return Pipeline<kTilesArg.value_stages>(control().values); }

  // The rings as a loader sees them.

  ST_DEVICE static auto landing_keys() {
    return Pipeline<kTilesArg.key_stages>(kConverts ? control().landed_keys : control().keys.full,
                                          control().keys.empty);
  }

  ST_DEVICE static auto landing_values() {
    return Pipeline<kTilesArg.value_stages>(
        kWidens ? control().landed_values : control().values.full, control().values.empty);
  }

  ST_DEVICE static Step& entry(u32 step) { return control().steps[queue().stage(step)]; }

  /// Waits for a step, and gives its flags.
  ST_DEVICE static u32 await_step(u32 step) {
    queue().wait(step);
    return uniform(entry(step).flags);
  }

  /// For a consumer without rows: passes an item's steps on, and gives the next step's flags.
  ST_DEVICE static u32 pass_item(u32& step) {
    u32 flags = 0;
    while (!(flags & (Step::kFirst | Step::kStop))) {
      keys().wait(step);
      keys().release(step);
      values().wait(step);
      values().release(step);
      queue().release(step);
      flags = await_step(++step);
    }
    return flags;
  }
};

/// Where a tile of `kSlabsArg` slabs lands. A slab of e4m3 numbers has the columns of two, and
/// lands in the second of them.
template <int kRowsArg, int kSlabsArg, bool kE4M3 = false>
struct Landing {
  static constexpr int kRows = kRowsArg;
  static constexpr int kPitch = kRows * kSlabRowBytes;
  static constexpr int kElementBytes = kE4M3 ? 1 : 2;
  static constexpr int kColumns = kSlabRowBytes / kElementBytes;
  static constexpr int kSlabs = kE4M3 ? ceil_div(kSlabsArg, 2) : kSlabsArg;

  static constexpr int offset(int slab) {
    return (kE4M3 ? mask::least(2 * slab + 1, kSlabsArg - 1) : slab) * kPitch;
  }
};

/// The first strip of its tile that an item takes, in a block that holds kRows rows.
template <int kRows>
ST_DEVICE int first_strip(const Item& item) {
  return kRows == kMostTileRows ? 0 : item.first_strip;
}

/// The row of the tile that a consumer's thread holds in one half of a strip's fragments.
ST_DEVICE int tile_row(int half, int strip) {
  return strip * kWarpRows + half * 8 + lane_index() / 4;
}

}  // namespace sparsetile::attn
