#pragma once

#include "device/ptx/matrix.cuh"

namespace sparsetile::ptx {

template <device::Half kType, int kCount>
ST_DEVICE void mma(float (&d)[kCount], const u32 (&a)[4], const u32 (&b)[kCount / 2]) {
  model::mma({.type = kType, .columns = 2 * kCount}, d, a, b);
}

template <int kCount, bool kAvailable = device::kHasFp8>
ST_DEVICE void mma_e4m3(float (&d)[kCount], const u32 (&a)[4], const u32 (&b)[kCount / 2]) {
  static_assert(kAvailable);
  model::mma({.columns = 2 * kCount, .e4m3 = true}, d, a, b);
}

template <device::Half kType, Major kMajorB, int kTiles, int kCount>
ST_DEVICE void mma_from_shared(float (&d)[kTiles][kCount], const u32 (&a)[kTiles][4],
                               const u32 (&row_addresses)[kCount / 8]) {
  model::mma({kType, kTiles, 2 * kCount, false, true, kMajorB == Major::kMN}, d[0], a[0],
             row_addresses);
}

template <device::Half kType, Major kMajorB, int kCount>
ST_DEVICE void mma_from_shared(float (&d)[kCount], const u32 (&a)[4],
                               const u32 (&row_addresses)[kCount / 8]) {
  model::mma({kType, 1, 2 * kCount, false, true, kMajorB == Major::kMN}, d, a, row_addresses);
}

}  // namespace sparsetile::ptx
