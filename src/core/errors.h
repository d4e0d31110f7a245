#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

#include "sparsetile/error.h"

namespace sparsetile {

/// Throws `ErrorType` with the message "operation: text".
template <class ErrorType = InvalidArgument, class... Args>
[[noreturn]] void fail(std::string_view operation, fmt::format_string<Args...> text,
                       Args&&... args) {
  throw ErrorType(fmt::format("{}: {}", operation, fmt::format(text, std::forward<Args>(args)...)));
}

}  // namespace sparsetile
