#pragma once

// Operations on the bytes and halves of one register.

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Bytes `kFirst` and the next of `word`, each extended by its sign to 16 bits.
template <int kFirst>
ST_DEVICE u32 extend_bytes(u32 word) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(0x9180 + kFirst * 0x1111));
  return pair;
}

/// Multiplies two pairs of bfloat16 numbers, subnormal ones too, and rounds to nearest even.
ST_DEVICE u32 multiply_bfloat16_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (device::kHasSm90Instructions) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    // Adding -0 changes no product, and keeps the sign of a zero.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  }
  return product;
}

/// Compares two pairs of bfloat16 numbers. A half is all ones where `a` is at least `b`.
ST_DEVICE u32 bfloat16_pairs_reach(u32 a, u32 b) {
  u32 mask;
  if constexpr (device::kHasSm90Instructions) {
    asm("set.ge.u32.bf16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
  } else {
    const auto reaches = [&](int shift) {
      return __uint_as_float(a >> shift << 16) >= __uint_as_float(b >> shift << 16);
    };
    mask = (reaches(0) ? 0xFFFFU : 0) | (reaches(16) ? 0xFFFF0000U : 0);
  }
  return mask;
}

}  // namespace sparsetile::ptx
