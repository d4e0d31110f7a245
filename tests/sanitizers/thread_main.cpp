#include <gtest/gtest.h>

#include "cpu/kernels.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // The SIMD kernels are not instrumented, so the sanitizer cannot see the guard of their table.
  sparsetile::cpu::supported_kernels();
  return RUN_ALL_TESTS();
}
