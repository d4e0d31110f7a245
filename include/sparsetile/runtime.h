#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "sparsetile/export.h"

namespace sparsetile {

/// The library's version, as "major.minor.patch".
SPARSETILE_API std::string_view version();

struct CpuInfo {
  int threads = 0;
  /// The instruction set that the kernels use on this processor, such as "AVX2".
  std::string simd_target;
};

struct CardInfo {
  std::string name;
  /// Compute capability times ten: 90 on an H100.
  int architecture = 0;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  /// Whether the library has kernels for this card.
  bool supported = false;
  /// The kernels in use: "hopper" or "portable". Empty if the card is not supported.
  std::string path;
  /// The architecture that calls plan for: the card's own, its nearest relative, or the one that
  /// SPARSETILE_ARCH names.
  int planned_architecture = 0;
  /// Whether SPARSETILE_ARCH makes it run as another card.
  bool forced = false;
};

struct CudaInfo {
  /// Whether GPU calls work on at least one card.
  bool available = false;
  /// Why they do not; empty when they do.
  std::string reason;
  /// The newest CUDA version that the driver runs, such as "13.0"; empty without a driver.
  std::string driver_version;
  /// The kernel compiler's version and file; empty without one.
  std::string nvrtc_version;
  std::string nvrtc_path;
  /// Where compiled kernels are kept; empty when the environment names no place.
  std::string cache_dir;
  /// In the order of `Device::index`.
  std::vector<CardInfo> cards;
};

struct Info {
  CpuInfo cpu;
  CudaInfo cuda;
};

/// Which back ends work here. A missing driver, card or compiler is reported, not thrown.
SPARSETILE_API Info info();

/// Sets the CPU back end's threads for the whole process. 0 restores the default, which is
/// OpenMP's.
SPARSETILE_API void set_threads(int threads);

struct PrecompileProgress {
  /// The variant that is now in the cache. The text lives until the callback returns.
  std::string_view kernel;
  /// Whether it was there already.
  bool was_cached = false;
  int done = 0;
  int total = 0;
};

/// Compiles the kernels of the tuned shapes into the disk cache, and returns how many there are.
/// Needs NVRTC but no GPU. `architecture` is a card's, such as "sm_89"; by default that of this
/// machine's first supported card, or else "sm_90a". SPARSETILE_ARCH applies as it does to calls.
/// `progress` is called on the calling thread, once for each kernel.
/// Throws DeviceError when NVRTC is missing or the cache cannot be written.
SPARSETILE_API int precompile(std::string_view architecture = {},
                              const std::function<void(const PrecompileProgress&)>& progress = {});

}  // namespace sparsetile
