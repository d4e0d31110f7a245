#pragma once

#include <span>
#include <string_view>

#include "mask/program.h"

namespace sparsetile::mask {

/// Turns steps into typed nodes, assigns the captures and sorts the nodes into stages.
Program lower(bool is_score, std::string_view steps, std::span<const Tensor> tables);

}  // namespace sparsetile::mask
