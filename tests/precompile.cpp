// Fills the disk cache with every kernel that the tests of the operations launch. Needs no GPU.
// The one argument names the card, sm_90a by default. SPARSETILE_ARCH applies.

#include <fmt/format.h>

#include <cstdio>
#include <exception>

#include "gpu/compile.h"
#include "support/kernel_variants.h"

int main(int argc, char** argv) try {
  namespace gpu = sparsetile::gpu;
  const gpu::Target target =
      gpu::target_for(argc > 1 ? gpu::parse_architecture(argv[1]).value_or(0) : gpu::kHopper);
  bool all_kept = true;
  gpu::compile_all(sparsetile::test::test_kernels(target.planned), target,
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
