#pragma once

#include <string>

#include "gpu/launch.h"

namespace sparsetile::gpu {

/// The translation unit that defines the spec's entry point for a planned architecture.
std::string kernel_source(const KernelSpec& spec, int architecture);

}  // namespace sparsetile::gpu
