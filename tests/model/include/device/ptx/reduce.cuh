#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE u32 warp_sum(u32 value) {
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

}  // namespace sparsetile::ptx
