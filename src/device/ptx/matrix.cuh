#pragma once

// Moves of 8 x 8 matrices of 16-bit numbers between shared memory and a warp's registers. Lane
// 8 * m + r passes the address of row r of matrix m. Register m of lane l holds row l / 4,
// columns 2 * (l % 4) and the next, of that matrix or of its transpose.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Which dimension of an operand is contiguous in shared memory: the summed one, or the other.
enum class Major { kK, kMN };

ST_DEVICE void load_matrices(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address)
               : "memory");
}

ST_DEVICE void load_transposed_matrices(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address)
               : "memory");
}

// With two matrices, the addresses of lanes 16 and up are not used.

ST_DEVICE void load_matrices(u32 (&matrices)[2], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(matrices[0]), "=r"(matrices[1])
               : "r"(row_address)
               : "memory");
}

ST_DEVICE void load_transposed_matrices(u32 (&matrices)[2], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(matrices[0]), "=r"(matrices[1])
               : "r"(row_address)
               : "memory");
}

/// stmatrix, for cards without it.
template <int kCount>
ST_DEVICE void store_matrices_by_word(u32 row_address, const u32 (&matrices)[kCount]) {
  const int lane = thread_index() & 31;
  ST_UNROLL
  for (int m = 0; m < kCount; ++m) {
    const u32 address = shuffle(row_address, 8 * m + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(matrices[m]) : "memory");
  }
}

ST_DEVICE void store_matrices(u32 row_address, const u32 (&matrices)[4]) {
  if constexpr (device::kHasSm90Instructions) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
        : "memory");
  } else {
    store_matrices_by_word(row_address, matrices);
  }
}

ST_DEVICE void store_transposed_matrices(u32 row_address, const u32 (&matrices)[2]) {
  if constexpr (device::kHasSm90Instructions) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row_address),
        "r"(matrices[0]), "r"(matrices[1])
        : "memory");
  } else {
    u32 transposed[2];
    ST_UNROLL
    for (int m = 0; m < 2; ++m) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(transposed[m])
                   : "r"(matrices[m]));
    }
    store_matrices_by_word(row_address, transposed);
  }
}

}  // namespace sparsetile::ptx
