#include "sparsetile/runtime.h"

#include <algorithm>

#include "core/errors.h"
#include "cpu/target.h"
#include "cpu/threads.h"
#include "gpu/compile.h"
#include "gpu/cuda/cards.h"
#include "gpu/cuda/nvrtc.h"
#include "gpu/kernel_list.h"

namespace sparsetile {
namespace {

CardInfo describe(const gpu::Card& card) {
  CardInfo info;
  info.name = card.name;
  info.architecture = card.real.architecture;
  info.multiprocessors = card.real.multiprocessors;
  info.memory_bytes = card.memory_bytes;
  info.supported = !card.refusal;
  if (info.supported) {
    info.planned_architecture = card.planned.architecture;
    info.path = gpu::path_name(info.planned_architecture);
    info.forced = info.planned_architecture != gpu::plan_card(card.real, {}, {}).architecture;
  }
  return info;
}

void describe_cards(CudaInfo& cuda) {
  for (const gpu::Card& card : gpu::cards()) {
    cuda.cards.push_back(describe(card));
  }
  if (std::none_of(cuda.cards.begin(), cuda.cards.end(), std::mem_fn(&CardInfo::supported))) {
    gpu::device_facts(0);  // Throws what a call would.
  }
}

void describe_compiler(CudaInfo& cuda) {
  cuda.nvrtc_version = to_string(gpu::nvrtc().version);
  cuda.nvrtc_path = gpu::nvrtc().path.string();
  const auto card = std::ranges::find_if(cuda.cards, &CardInfo::supported);
  if (card != cuda.cards.end()) {
    gpu::require_compiler({card->planned_architecture, card->architecture});
  }
}

CudaInfo cuda_info() {
  CudaInfo cuda;
  cuda.cache_dir = gpu::cache_folder().string();
  if (const gpu::CudaVersion version = gpu::driver_version(); version.major > 0) {
    cuda.driver_version = to_string(version);
  }
  for (const auto describe_part : {describe_cards, describe_compiler}) {
    try {
      describe_part(cuda);
    } catch (const Error& error) {
      const std::string_view message = error.what();
      if (cuda.reason.empty()) {
        cuda.reason = message.substr(message.find(' ') + 1);  // Without the operation's name.
      }
    }
  }
  cuda.available = cuda.reason.empty();
  return cuda;
}

gpu::Target precompile_target(std::string_view architecture) {
  if (architecture.empty()) {
    const std::vector<CardInfo> cards = cuda_info().cards;
    const auto card = std::ranges::find_if(cards, &CardInfo::supported);
    if (card == cards.end()) return gpu::target_for(gpu::kHopper);
    return {card->planned_architecture, card->architecture};
  }
  const std::optional<int> card = gpu::parse_architecture(architecture);
  if (!card || *card < gpu::kArchitectures[0]) {
    fail<Unsupported>("precompile",
                      "the architecture is '{}', expected sm_80 or newer, such as sm_89 or sm_90a",
                      architecture);
  }
  return gpu::target_for(*card);
}

}  // namespace

std::string_view version() { return SPARSETILE_VERSION; }

Info info() {
  return {.cpu = {.threads = cpu::thread_count(), .simd_target = cpu::simd_target()},
          .cuda = cuda_info()};
}

void set_threads(int threads) { cpu::set_threads(threads); }

int precompile(std::string_view architecture,
               const std::function<void(const PrecompileProgress&)>& progress) {
  const gpu::Target target = precompile_target(architecture);
  if (gpu::cache_folder().empty()) {
    fail<DeviceError>("precompile", "there is no cache folder; set SPARSETILE_CACHE_DIR or HOME");
  }
  const std::vector<gpu::KernelSpec> specs = gpu::tuned_kernels(target.planned);
  const int total = static_cast<int>(specs.size());
  int done = 0;
  gpu::compile_all(specs, target, [&](const auto& spec, const gpu::CompiledKernel& kernel) {
    if (kernel.store_error) {
      fail<DeviceError>("precompile", "cannot write to the cache folder {}: {}",
                        gpu::cache_folder().string(), kernel.store_error.message());
    }
    ++done;
    if (progress) {
      progress(
          {.kernel = spec.function, .was_cached = kernel.was_cached, .done = done, .total = total});
    }
  });
  return total;
}

}  // namespace sparsetile
