#pragma once

#include <gtest/gtest.h>

#include <string>

#include "gpu/launch.h"
#include "sparsetile/runtime.h"

#define SKIP_WITHOUT_NVRTC() \
  if (::sparsetile::info().cuda.nvrtc_version.empty()) GTEST_SKIP() << "NVRTC is not installed"

namespace sparsetile::test {

/// A kernel of 128 threads whose parameter is `u32* words`.
inline gpu::KernelSpec small_kernel(const std::string& body) {
  return {.name = "small_kernel",
          .header = "device/ptx/thread.cuh",
          .function = "[](u32* words) {" + body + "}",
          .params = "u32*",
          .threads = 128};
}

/// Each thread adds `amount` to the first word.
inline gpu::KernelSpec adding_kernel(int amount) {
  return small_kernel("ptx::atomic_add(words, " + std::to_string(amount) + ");");
}

}  // namespace sparsetile::test
