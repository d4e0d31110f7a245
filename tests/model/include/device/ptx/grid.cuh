#pragma once

// The model runs one kernel at a time, so none begins early.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE void admit_next_kernel() {}
ST_DEVICE void wait_for_previous_kernel() {}

}  // namespace sparsetile::ptx
