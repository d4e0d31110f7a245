#include "gpu/launch.h"

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "gpu/compile.h"
#include "gpu/cuda/cards.h"

namespace sparsetile::gpu {

class Kernel {
 public:
  /// Only threads that want this very kernel wait for it. After a failure the next one tries again.
  void load_once(const KernelSpec& spec, int device) {
    if (loaded_.load(std::memory_order_acquire)) {
      return;
    }
    const std::lock_guard lock(loading_);
    if (!loaded_.load(std::memory_order_relaxed)) {
      load(spec, device);
      loaded_.store(true, std::memory_order_release);
    }
  }

  void* function() const { return function_; }
  int device() const { return device_; }
  int threads() const { return threads_; }
  const DeviceFacts& facts() const { return facts_; }

 private:
  void load(const KernelSpec& spec, int device) {
    const DeviceScope scope(device);
    const SetUpScope set_up;
    const Driver& cuda = driver();
    facts_ = device_facts(device);
    cubin_ = compile(spec, cards()[device].target()).image.cubin;
    void* module = nullptr;
    cuda.load_module(&module, cubin_.data());
    cuda.find_function(&function_, module, spec.name.c_str());
    int static_bytes = 0;
    cuda.function_attribute(&static_bytes, FunctionAttribute::kStaticSharedBytes, function_);
    cuda.set_function_attribute(function_, FunctionAttribute::kMaxDynamicSharedBytes,
                                facts_.shared_bytes - static_bytes);
    device_ = device;
    threads_ = spec.threads;
  }

  std::atomic<bool> loaded_ = false;
  std::mutex loading_;
  /// Kept for tools such as debuggers, which read a module's image after it is loaded.
  std::string cubin_;
  void* function_ = nullptr;
  int device_ = 0;
  int threads_ = 0;
  DeviceFacts facts_;
};

namespace {

/// One device's kernels, loaded or not. Its lock is never held while one loads.
class KernelTable {
 public:
  Kernel& operator[](const KernelSpec& spec) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = kernels_.find(spec); found != kernels_.end()) {
        return found->second;
      }
    }
    const std::lock_guard lock(mutex_);
    return kernels_[spec];
  }

 private:
  std::shared_mutex mutex_;
  std::map<KernelSpec, Kernel> kernels_;
};

}  // namespace

const Kernel& load_kernel(const KernelSpec& spec, int device) {
  const Kernel* last = spec.last_loaded.kernel.load(std::memory_order_acquire);
  if (last != nullptr && last->device() == device) {
    return *last;
  }
  device_facts(device);  // Refuses a card that is absent or has no kernels.
  static auto& tables = *new std::vector<KernelTable>(cards().size());
  Kernel& kernel = tables[device][spec];
  kernel.load_once(spec, device);
  spec.last_loaded.kernel.store(&kernel, std::memory_order_release);
  return kernel;
}

void launch(const Kernel& kernel, const Grid& grid, const void* params, void* stream) {
  check_grid(grid, kernel.facts());
  if (grid.blocks > 0) {
    static constexpr LaunchAttribute kEarly{LaunchAttribute::kProgrammaticStreamSerialization, {1}};
    const bool early = grid.starts_early && kernel.facts().architecture >= kHopper;
    const LaunchConfig config{.grid = {static_cast<unsigned>(grid.blocks), 1, 1},
                              .block = {static_cast<unsigned>(kernel.threads()), 1, 1},
                              .shared_bytes = static_cast<unsigned>(grid.shared_bytes),
                              .stream = stream,
                              .attributes = &kEarly,
                              .attribute_count = early ? 1U : 0U};
    driver().launch(&config, kernel.function(), &params, nullptr);
  }
}

void zero_words(void* address, std::size_t words, void* stream) {
  if (words > 0) {
    driver().set_words(address, 0, words, stream);
  }
}

}  // namespace sparsetile::gpu
