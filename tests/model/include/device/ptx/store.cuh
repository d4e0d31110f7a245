#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE void store_if(bool present, device::Words4* target, const device::Words4& words) {
  if (present) *target = words;
}

}  // namespace sparsetile::ptx
