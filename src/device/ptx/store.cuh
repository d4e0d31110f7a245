#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// Stores 16 aligned bytes to global memory. From an `if`, the compiler would branch around the
/// store and the instructions that make its value.
ST_DEVICE void store_if(bool present, device::Words4* target, const device::Words4& words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(
          words.word[0]),
      "r"(words.word[1]), "r"(words.word[2]), "r"(words.word[3]), "l"(target),
      "r"(static_cast<u32>(present))
      : "memory");
}

}  // namespace sparsetile::ptx
