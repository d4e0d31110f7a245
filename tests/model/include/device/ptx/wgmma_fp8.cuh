#pragma once

#include "device/ptx/wgmma.cuh"

namespace sparsetile::ptx {

template <int kCount, bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_e4m3(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kAvailable);
  model::wgmma({.columns = 2 * kCount, .a = {a}, .b = {b}, .accumulate = accumulate, .e4m3 = true},
               d, nullptr);
}

}  // namespace sparsetile::ptx
