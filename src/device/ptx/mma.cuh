#pragma once

// A warp's matrix multiplication, on every card: d[16, N] += a[16, 16] * b[16, N], in float32, with
// N = 2 * kCount. `d` and `a` are laid out as a warp's share of a wgmma's. Registers 2 * j and the
// next of `b` hold column 8 * j + lane / 4, in the two halves of the depth.

#include "device/ptx/matrix.cuh"

namespace sparsetile::ptx {

// clang-format off
#define ST_MMA(form, d, a, b)                                                            \
  asm volatile("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])                  \
               : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))
// clang-format on

template <device::Half kType>
ST_DEVICE void mma_eight_columns(float* d, const u32* a, const u32* b) {
  if constexpr (kType == device::Half::kBFloat16) {
    ST_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", d, a, b);
  } else {
    ST_MMA("m16n8k16.row.col.f32.f16.f16.f32", d, a, b);
  }
}

template <device::Half kType, int kCount>
ST_DEVICE void mma(float (&d)[kCount], const u32 (&a)[4], const u32 (&b)[kCount / 2]) {
  static_assert(kCount % 4 == 0);
  ST_UNROLL
  for (int j = 0; j < kCount / 4; ++j) mma_eight_columns<kType>(d + 4 * j, a, b + 2 * j);
}

/// As mma, for e4m3 numbers: the depth is 32.
template <int kCount, bool kAvailable = device::kHasFp8>
ST_DEVICE void mma_e4m3(float (&d)[kCount], const u32 (&a)[4], const u32 (&b)[kCount / 2]) {
  static_assert(kAvailable && kCount % 4 == 0);
  ST_UNROLL
  for (int j = 0; j < kCount / 4; ++j) {
    ST_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", d + 4 * j, a, b + 2 * j);
  }
}

#undef ST_MMA

/// As mma for kTiles tiles of rows, with a `b` that is loaded as it is used: four matrices for each
/// address, transposed for Major::kMN. It is one primitive so that the host model takes one step.
template <device::Half kType, Major kMajorB, int kTiles, int kCount>
ST_DEVICE void mma_from_shared(float (&d)[kTiles][kCount], const u32 (&a)[kTiles][4],
                               const u32 (&row_addresses)[kCount / 8]) {
  static_assert(kCount % 8 == 0);
  ST_UNROLL
  for (int j = 0; j < kCount / 8; ++j) {
    u32 b[4];
    if constexpr (kMajorB == Major::kK) {
      load_matrices(b, row_addresses[j]);
    } else {
      load_transposed_matrices(b, row_addresses[j]);
    }
    ST_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      mma_eight_columns<kType>(d[tile] + 8 * j, a[tile], b);
      mma_eight_columns<kType>(d[tile] + 8 * j + 4, a[tile], b + 2);
    }
  }
}

/// The same for one tile.
template <device::Half kType, Major kMajorB, int kCount>
ST_DEVICE void mma_from_shared(float (&d)[kCount], const u32 (&a)[4],
                               const u32 (&row_addresses)[kCount / 8]) {
  mma_from_shared<kType, kMajorB>(reinterpret_cast<float(&)[1][kCount]>(d),
                                  reinterpret_cast<const u32(&)[1][4]>(a), row_addresses);
}

}  // namespace sparsetile::ptx
