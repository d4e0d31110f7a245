#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <system_error>

#include "gpu/disk_cache.h"
#include "gpu/launch.h"

// Compiling needs NVRTC, and neither a card nor a driver.

namespace sparsetile::gpu {

/// The cards that the kernels are written for, and the compiler's name for them.
inline constexpr int kHopper = 90;
inline constexpr std::string_view kHopperTarget = "sm_90a";

struct CompiledKernel {
  /// `parse_report` reads its log.
  KernelImage image;
  bool was_cached = false;
  /// Why the disk cache could not keep it.
  std::error_code store_error;
};

/// Takes the variant from the disk cache, or compiles it and tries to keep it there. Throws
/// DeviceError, with the compiler's log, when it does not compile.
CompiledKernel compile(const KernelSpec& spec, std::string_view target);

/// Compiles on several threads, and hands each result to `visit` in order, on the calling thread.
void compile_all(std::span<const KernelSpec> specs, std::string_view target,
                 const std::function<void(const KernelSpec&, const CompiledKernel&)>& visit);

}  // namespace sparsetile::gpu
