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

/// As copy_async, but reads only the first `bytes` of the 16, and writes zeros after them.
ST_DEVICE void copy_start_async(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

}  // namespace sparsetile::ptx
