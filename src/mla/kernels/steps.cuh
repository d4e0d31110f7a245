#pragma once

// What every attention kernel starts from: its shape, and the queue in which the planner's warp
// tells the others what to do next.

#include "device/pipeline.cuh"
#include "device/slab.cuh"
#include "device/view.cuh"
#include "mla/kernels/storage.h"

namespace sparsetile::mla {

using namespace device;  // NOLINT(google-build-using-namespace): the kernels' vocabulary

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
  static constexpr bool kWidens = kFormat != KeyFormat::kPlain || kExtraFormat != KeyFormat::kPlain;
};

/// Calls `action` with the format of a step's keys as its template argument.
template <class Shape, class Action>
ST_DEVICE void with_format(u32 flags, Action action) {
  if (Shape::kFormat == Shape::kExtraFormat || !(flags & Step::kExtra)) {
    action.template operator()<Shape::kFormat>();
  } else {
    action.template operator()<Shape::kExtraFormat>();
  }
}

/// Shared memory with a Schedule at `kOffset`. It has no state, so it costs no registers.
template <int kOffset>
struct StepQueue {
  ST_DEVICE static u8* at(u32 offset) { return ptx::shared_memory() + offset; }
  ST_DEVICE static u32 address(u32 offset) { return ptx::shared_address(at(0)) + offset; }

  ST_DEVICE static Schedule& schedule() { return *reinterpret_cast<Schedule*>(at(kOffset)); }
  ST_DEVICE static auto queue() { return Pipeline<kQueueSteps>(schedule().queue); }
  ST_DEVICE static Step& entry(u32 step) { return schedule().steps[queue().stage(step)]; }

  /// Waits for a step, and gives its flags.
  ST_DEVICE static u32 await_step(u32 step) {
    queue().wait(step);
    return uniform(entry(step).flags);
  }
};

/// Runs a role's two kinds of step until the last.
template <class Block, class Role>
ST_DEVICE void consume(Role&& role) {
  u32 step = 0;
  u32 flags = Block::await_step(step);
  while (true) {
    role.boundary(step, flags);
    if (!(flags & Step::kStart)) return;
    while (true) {
      flags = Block::await_step(++step);
      if (!(flags & Step::kKeys)) break;
      role.tile(step, flags);
    }
  }
}

}  // namespace sparsetile::mla
