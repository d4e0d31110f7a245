#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

/// As copy_async, for 4 aligned bytes.
ST_DEVICE void copy_word_async(u32 target, const void* source, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(
          target),
      "l"(source), "r"(static_cast<u32>(present))
      : "memory");
}

/// As copy_async, for 8 aligned bytes.
ST_DEVICE void copy_two_words_async(u32 target, const void* source, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(
          target),
      "l"(source), "r"(static_cast<u32>(present))
      : "memory");
}

}  // namespace sparsetile::ptx
