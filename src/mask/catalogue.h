#pragma once

#include <span>
#include <string_view>

#include "mask/program.h"

namespace sparsetile::mask {

/// The operation of kernels/operations.h with this name and these operands. It exists.
const Operation& find_operation(std::string_view name, std::span<const Type> operands);

}  // namespace sparsetile::mask
