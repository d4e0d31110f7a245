#pragma once

#include <string>

#include "gpu/launch.h"

namespace sparsetile::gpu {

/// The translation unit that defines the spec's entry point.
std::string kernel_source(const KernelSpec& spec);

}  // namespace sparsetile::gpu
