#pragma once

#include <string>

namespace sparsetile::model {

/// The kernel source lines on the calling fiber's stack, innermost first.
std::string kernel_backtrace();

}  // namespace sparsetile::model
