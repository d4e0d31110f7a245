#pragma once

// Moves of 8 x 8 matrices of 16-bit numbers between shared memory and a warp's registers. Lane
// 8 * m + r passes the address of row r of matrix m. Register m of lane l holds row l / 4,
// columns 2 * (l % 4) and the next, of that matrix or of its transpose.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

ST_DEVICE void load_matrices(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address)
               : "memory");
}

ST_DEVICE void store_matrices(u32 row_address, const u32 (&matrices)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

/// Two matrices; the addresses of lanes 16 and up are not used.
ST_DEVICE void store_transposed_matrices(u32 row_address, const u32 (&matrices)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row_address),
               "r"(matrices[0]), "r"(matrices[1])
               : "memory");
}

}  // namespace sparsetile::ptx
