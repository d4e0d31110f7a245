#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE void load_matrices(u32 (&matrices)[4], u32 row_address) {
  model::load_matrices(matrices, 4, row_address);
}

ST_DEVICE void store_matrices(u32 row_address, const u32 (&matrices)[4]) {
  model::store_matrices(row_address, matrices, 4, false);
}

ST_DEVICE void store_transposed_matrices(u32 row_address, const u32 (&matrices)[2]) {
  model::store_matrices(row_address, matrices, 2, true);
}

}  // namespace sparsetile::ptx
