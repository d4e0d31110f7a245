#pragma once

#include <functional>
#include <span>
#include <system_error>

#include "gpu/architecture.h"
#include "gpu/disk_cache.h"
#include "gpu/launch.h"

// Compiling needs NVRTC, and neither a card nor a driver.

namespace sparsetile::gpu {

struct CompiledKernel {
  /// `parse_report` reads its log.
  KernelImage image;
  bool was_cached = false;
  /// Why the disk cache could not keep it.
  std::error_code store_error;
};

/// Throws DeviceError when NVRTC is missing, or too old for the target.
void require_compiler(const Target& target);

/// Takes the variant from the disk cache, or compiles it and tries to keep it there. Throws
/// DeviceError, with the compiler's log, when it does not compile.
CompiledKernel compile(const KernelSpec& spec, const Target& target);

/// Compiles on several threads, and hands each result to `visit` in order, on the calling thread.
void compile_all(std::span<const KernelSpec> specs, const Target& target,
                 const std::function<void(const KernelSpec&, const CompiledKernel&)>& visit);

}  // namespace sparsetile::gpu
