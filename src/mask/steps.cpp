#include "mask/steps.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "core/errors.h"
#include "mask/program.h"

namespace sparsetile::mask {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_among(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

/// 0 for a name that is no operation.
std::size_t operand_count(std::string_view name) {
  if (is_among(name, {"neg", "invert", "bool", "int", "float", "abs", "floor", "ceil", "sqrt",
                      "exp", "exp2", "log", "log2", "tanh", "sin", "cos"})) {
    return 1;
  }
  if (is_among(name, {"add",    "sub",    "mul", "truediv", "floordiv", "mod",    "pow",
                      "lshift", "rshift", "and", "or",      "xor",      "eq",     "ne",
                      "lt",     "le",     "gt",  "ge",      "minimum",  "maximum"})) {
    return 2;
  }
  return name == "where" ? 3 : 0;
}

/// Takes the text up to the separator, and the separator, off `rest`.
std::string_view take(std::string_view& rest, char separator) {
  const std::string_view taken = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(taken.size() + 1, rest.size()));
  return taken;
}

template <class T>
T take_number(std::string_view& rest, const Step& step) {
  const std::string_view field = take(rest, ' ');
  T value{};
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), value);
  if (error != std::errc{} || end != field.data() + field.size()) {
    fail(kRecording, "step \"{:.60}\" holds \"{:.40}\", expected a number that fits 64 bits",
         step.text, field);
  }
  return value;
}

Step parse_step(std::string_view text, std::int64_t position) {
  std::string_view rest = text;
  Step step{text, take(rest, ' ')};
  if (is_among(step.name, {"integer", "table"})) step.value = take_number<std::int64_t>(rest, step);
  if (step.name == "real") {
    step.value = std::bit_cast<std::uint32_t>(static_cast<float>(take_number<double>(rest, step)));
  }
  while (!rest.empty()) {
    const auto operand = take_number<std::int64_t>(rest, step);
    if (operand < 0 || operand >= position) {
      fail(kRecording, "step {}, \"{:.60}\", takes step {}, expected an earlier one", position,
           text, operand);
    }
    step.operands.push_back(static_cast<int>(operand));
  }
  const bool is_leaf =
      step.operands.empty() &&
      is_among(step.name, {"x", "b", "h", "q", "kv", "true", "false", "integer", "real"});
  if (!is_leaf && step.name != "table") check_operation(step.name, step.operands.size());
  return step;
}

}  // namespace

std::vector<Step> parse_steps(std::string_view text) {
  if (text.empty()) fail(kRecording, "there are no steps, expected at least the result");
  std::vector<Step> steps;
  while (!text.empty()) {
    if (steps.size() == kMaxSteps) {
      fail<Unsupported>(kRecording, "the function has over {} steps; look values up in a table",
                        kMaxSteps);
    }
    steps.push_back(parse_step(take(text, ';'), std::ssize(steps)));
  }
  return steps;
}

void check_operation(std::string_view name, std::size_t operands) {
  const std::size_t expected = operand_count(name);
  if (expected == 0) fail(kRecording, "\"{:.40}\" is no operation, expected one such as add", name);
  if (operands != expected) {
    fail(kRecording, "{} has {} operands, expected {}", name, operands, expected);
  }
}

}  // namespace sparsetile::mask
