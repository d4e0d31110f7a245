#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>

#include "sparsetile/tensor.h"

namespace sparsetile::gpu {

/// The architectures that have kernels, as compute capabilities times ten. Every other card plans
/// as one of them. Hopper has kernels of its own, and the rest share the portable ones.
inline constexpr int kArchitectures[] = {80, 86, 89, 90, 100, 120};
/// The first with FP8 instructions.
inline constexpr int kAda = 89;
inline constexpr int kHopper = 90;

/// The most dynamic shared memory that a block has on one of kArchitectures.
constexpr int shared_bytes_of(int architecture) {
  if (architecture == 80) return 163 * 1024;
  return (architecture == kHopper || architecture == 100 ? 227 : 99) * 1024;
}

/// What a plan may know of a card. Under SPARSETILE_ARCH it describes the card that is imitated.
struct DeviceFacts {
  /// One of kArchitectures. Kernels see it as ST_ARCH.
  int architecture = 0;
  int multiprocessors = 0;
  /// The most dynamic shared memory that one block can have.
  int shared_bytes = 0;

  /// Whether Hopper's kernels run, and not the portable ones.
  constexpr bool is_hopper() const { return architecture == kHopper; }

  /// How many blocks one multiprocessor holds, if their registers fit too.
  constexpr int resident_blocks(int threads, int block_shared_bytes) const {
    constexpr int kReservedBytes = 1024;  // The driver's share of each block.
    const bool is_large = architecture == 80 || architecture == kHopper || architecture == 100;
    const int by_threads = (is_large ? 2048 : 1536) / threads;
    const int by_memory = (shared_bytes + kReservedBytes) / (block_shared_bytes + kReservedBytes);
    return by_threads < by_memory ? by_threads : by_memory;
  }
};

/// Throws, with the reason, when there is no such card or it cannot run the kernels.
const DeviceFacts& device_facts(int device);

/// A kernel loaded on one device. It lives as long as the process.
class Kernel;

/// What a spec last loaded as. It is no part of the spec's value: a copy starts without it.
struct LastLoaded {
  mutable std::atomic<const Kernel*> kernel = nullptr;

  LastLoaded() = default;
  LastLoaded(const LastLoaded& /*other*/) {}
  LastLoaded& operator=(const LastLoaded& /*other*/) {
    kernel = nullptr;
    return *this;
  }

  bool operator==(const LastLoaded& /*other*/) const { return true; }
  auto operator<=>(const LastLoaded& /*other*/) const { return std::strong_ordering::equal; }
};

/// One compiled variant: a kernel that passes its only parameter to a device function.
struct KernelSpec {
  /// The entry point's name, which profilers show. Variants of one kernel share it.
  std::string name;
  /// The file that defines `function`, relative to src/.
  std::string header;
  /// `void function(const params&)` with its template arguments, from namespace sparsetile.
  std::string function;
  /// The parameter's type, from namespace sparsetile.
  std::string params;
  int threads = 0;
  /// Blocks that must fit one multiprocessor, which caps the registers.
  int resident_blocks = 1;
  /// Text that follows the header, for a `function` that the library does not embed.
  std::string source{};
  /// Spares a spec that is kept the search for its kernel, so change none that has been loaded.
  LastLoaded last_loaded{};

  friend auto operator<=>(const KernelSpec&, const KernelSpec&) = default;
};

/// Finds the kernel in memory or on disk, or compiles it. Safe from any thread and during capture.
const Kernel& load_kernel(const KernelSpec& spec, int device);

struct Grid {
  std::int64_t blocks = 1;
  /// Dynamic shared memory, which starts on a 1,024-byte boundary.
  int shared_bytes = 0;
  /// Hides the launch behind the kernel before it; see device/ptx/grid.cuh. Ignored before Hopper.
  bool starts_early = false;
};

/// Makes a device's primary context current on this thread, and restores the one before it.
/// The calls below need one.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

/// Queues the kernel. `params` points to the struct that its spec names.
void launch(const Kernel& kernel, const Grid& grid, const void* params, void* stream);

/// Queues the zeroing of `words` 32-bit words.
void zero_words(void* address, std::size_t words, void* stream);

}  // namespace sparsetile::gpu
