#include "gpu/kernel_report.h"

#include <charconv>

namespace sparsetile::gpu {
namespace {

/// The sum of the numbers that stand just before `unit`. Each function has its own line.
int total_of(std::string_view log, std::string_view unit) {
  int total = 0;
  for (auto end = log.find(unit); end != std::string_view::npos; end = log.find(unit, end + 1)) {
    const auto begin = log.substr(0, end).find_last_not_of("0123456789") + 1;
    int number = 0;
    std::from_chars(log.data() + begin, log.data() + end, number);
    total += number;
  }
  return total;
}

}  // namespace

KernelReport parse_report(std::string_view log) {
  const auto says = [&](std::string_view text) { return log.find(text) != std::string_view::npos; };
  return {
      .registers = total_of(log, " registers"),
      .stack_bytes = total_of(log, " bytes stack frame"),
      .spill_bytes = total_of(log, " bytes spill"),
      .serialized_wgmma = says("instructions are serialized") || says("warpgroup.wait is injected"),
  };
}

}  // namespace sparsetile::gpu
