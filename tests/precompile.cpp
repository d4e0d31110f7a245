// Fills the disk cache with every kernel that the tests of the operations launch. Needs no GPU.

#include <fmt/format.h>

#include <cstdio>
#include <exception>

#include "gpu/compile.h"
#include "support/kernel_variants.h"

int main() try {
  namespace gpu = sparsetile::gpu;
  bool all_kept = true;
  gpu::compile_all(sparsetile::test::test_kernels(), gpu::kHopperTarget,
                   [&](const gpu::KernelSpec& spec, const gpu::CompiledKernel& kernel) {
                     fmt::print("{} {}\n", kernel.was_cached ? "cached  " : "compiled",
                                spec.function);
                     if (!kernel.store_error) return;
                     fmt::print(stderr, "not kept: {}\n", kernel.store_error.message());
                     all_kept = false;
                   });
  return all_kept ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
