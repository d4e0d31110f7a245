#pragma once

// A kernel launched with Grid::starts_early may begin before the one queued before it has ended.
// Before sm_90 none does.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Lets the next kernel begin, once every block has called it or ended.
ST_DEVICE void admit_next_kernel() {
  if constexpr (device::kHasSm90Instructions) asm volatile("griddepcontrol.launch_dependents;");
}

/// Waits until the kernel before this one has ended. An early kernel touches no global memory
/// first.
ST_DEVICE void wait_for_previous_kernel() {
  if constexpr (device::kHasSm90Instructions) asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace sparsetile::ptx
