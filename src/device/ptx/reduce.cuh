#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// The sum over all 32 lanes, in one instruction.
ST_DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0U, value); }

}  // namespace sparsetile::ptx
