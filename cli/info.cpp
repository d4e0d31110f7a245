#include <fmt/core.h>

#include <cstdio>

#include "commands.h"
#include "sparsetile/runtime.h"

namespace sparsetile::cli {

void print_info() {
  const CudaInfo cuda = info().cuda;
  fmt::print("sparsetile {}\n", version());
  fmt::print("cpu: {}\n", cpu_backend().name);
  fmt::print("cuda: {}\n", cuda.available ? "available" : "not available: " + cuda.reason);
  for (std::size_t index = 0; index < cuda.cards.size(); ++index) {
    const CardInfo& card = cuda.cards[index];
    fmt::print("  cuda:{}: {}, sm_{}, {} multiprocessors, {} MiB, {}\n", index, card.name,
               card.architecture, card.multiprocessors, card.memory_bytes >> 20,
               card.supported ? describe_path(card) : "not supported");
  }
  fmt::print("  driver: {}\n", cuda.driver_version.empty() ? "none" : cuda.driver_version);
  fmt::print("  NVRTC: {}\n", cuda.nvrtc_version.empty()
                                  ? "none"
                                  : fmt::format("{} ({})", cuda.nvrtc_version, cuda.nvrtc_path));
  fmt::print("  kernel cache: {}\n", cuda.cache_dir.empty() ? "none" : cuda.cache_dir);
}

void precompile_kernels(const std::string& architecture) {
  const int count = precompile(architecture, [](const PrecompileProgress& progress) {
    fmt::print(stderr, "[{}/{}] {}{}\n", progress.done, progress.total, progress.kernel,
               progress.was_cached ? " (cached)" : "");
  });
  fmt::print("{} kernels are in {}\n", count, info().cuda.cache_dir);
}

}  // namespace sparsetile::cli
