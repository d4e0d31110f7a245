#pragma once

#include "device/ptx/wgmma.cuh"

namespace sparsetile::ptx {

ST_DEVICE void wgmma_e4m3(float (&d)[64], u64 a, u64 b, bool accumulate) {
  model::wgmma({.columns = 128, .a = {a}, .b = {b}, .accumulate = accumulate, .e4m3 = true}, d,
               nullptr);
}

}  // namespace sparsetile::ptx
