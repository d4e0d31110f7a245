#pragma once

#include "gpu/launch.h"

namespace sparsetile::model {

using EntryPoint = void (*)(const void* params);

/// Compiles the kernel as host C++, unless the build folder has it already, and loads it.
/// Throws DeviceError with the compiler's messages.
EntryPoint compile_for_host(const gpu::KernelSpec& spec, int architecture);

}  // namespace sparsetile::model
