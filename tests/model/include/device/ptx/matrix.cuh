#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

enum class Major : u8 { kK, kMN };

template <int kCount>
ST_DEVICE void load_matrices(u32 (&matrices)[kCount], u32 row_address) {
  model::load_matrices(matrices, kCount, row_address, false);
}

template <int kCount>
ST_DEVICE void load_transposed_matrices(u32 (&matrices)[kCount], u32 row_address) {
  model::load_matrices(matrices, kCount, row_address, true);
}

ST_DEVICE void store_matrices(u32 row_address, const u32 (&matrices)[4]) {
  model::store_matrices(row_address, matrices, 4, false);
}

ST_DEVICE void store_transposed_matrices(u32 row_address, const u32 (&matrices)[2]) {
  model::store_matrices(row_address, matrices, 2, true);
}

}  // namespace sparsetile::ptx
