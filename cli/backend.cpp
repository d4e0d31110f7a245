#include "backend.h"

#include <algorithm>

#include "core/errors.h"
#include "core/tensor.h"
#include "cpu/target.h"
#include "cpu/threads.h"

namespace sparsetile::cli {

std::string Backend::description() const { return fmt::format("{} ({})", to_string(device), name); }

std::string describe_path(const CardInfo& card) {
  if (card.planned_architecture == card.architecture) return card.path + " path";
  return fmt::format("{} path as sm_{}{}", card.path, card.planned_architecture,
                     card.forced ? ", by SPARSETILE_ARCH" : "");
}

Backend cpu_backend(std::string why_not_gpu) {
  const int threads = cpu::thread_count();
  return {Device{},
          fmt::format("{}, {} thread{}", cpu::simd_target(), threads, threads == 1 ? "" : "s"),
          std::move(why_not_gpu)};
}

Backend choose_backend(DeviceChoice choice) {
  if (choice == DeviceChoice::kCpu) return cpu_backend();
  const CudaInfo cuda = info().cuda;
  const auto card = std::ranges::find_if(cuda.cards, &CardInfo::supported);
  if (cuda.available && card != cuda.cards.end()) {
    return {{DeviceType::kCuda, static_cast<int>(card - cuda.cards.begin())},
            card->name,
            {},
            describe_path(*card),
            card->forced};
  }
  if (choice == DeviceChoice::kCuda) fail<Unsupported>("--device cuda", "{}", cuda.reason);
  return cpu_backend(cuda.reason);
}

void print_backend(const Backend& backend) {
  fmt::print("device: {}\n", backend.description());
  if (backend.is_gpu()) fmt::print("kernels: {}\n", backend.path);
  if (!backend.why_not_gpu.empty()) fmt::print("GPU not used: {}\n", backend.why_not_gpu);
}

}  // namespace sparsetile::cli
