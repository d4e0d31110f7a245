#pragma once

// The text form of a function: steps between semicolons, each a name and fields between spaces.

#include <cstdint>
#include <string_view>
#include <vector>

namespace sparsetile::mask {

/// How errors name the recording of a function.
inline constexpr std::string_view kRecording = "expression";

struct Step {
  std::string_view text;
  std::string_view name;
  /// The number of an `integer`, the bits of a `real` as float32, or the place of a `table`.
  std::int64_t value = 0;
  /// Earlier steps.
  std::vector<int> operands{};
};

/// Checks the syntax, and the names and operand counts of all but tables. Never empty.
std::vector<Step> parse_steps(std::string_view text);

/// Throws unless a step of this name takes this many operands, and at least one.
void check_operation(std::string_view name, std::size_t operands);

}  // namespace sparsetile::mask
