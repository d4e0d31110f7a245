#include "backtrace.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>

#include <array>
#include <cstdio>
#include <map>
#include <string_view>
#include <vector>

namespace sparsetile::model {
namespace {

/// The kernel's lines at a return address: one for each inlined call. The sanitizer's own
/// symbolizer would miss every kernel that is loaded after its first use.
std::vector<std::string> lines_at(const void* address) {
  Dl_info library{};
  if (dladdr(address, &library) == 0 || !std::string_view(library.dli_fname).ends_with(".so")) {
    return {};
  }
  const auto offset = static_cast<const char*>(address) - static_cast<char*>(library.dli_fbase);
  const std::string command = fmt::format("addr2line -ie '{}' {:x}", library.dli_fname, offset - 1);
  FILE* output = popen(command.c_str(), "r");
  if (output == nullptr) return {};
  std::vector<std::string> lines;
  std::array<char, 4096> text{};
  while (std::fgets(text.data(), text.size(), output) != nullptr) {
    std::string_view line = text.data();
    if (line.find(".cuh:") == line.npos || line.find("device/ptx/") != line.npos) continue;
    line.remove_prefix(line.rfind('/') + 1);
    lines.emplace_back(line.substr(0, line.find_first_of(" \n")));
  }
  pclose(output);
  return lines;
}

}  // namespace

std::string kernel_backtrace() {
  static std::map<const void*, std::vector<std::string>> known;
  std::array<void*, 64> frames{};
  const int depth = backtrace(frames.data(), frames.size());
  std::string text;
  for (int i = 0; i < depth; ++i) {
    if (!known.contains(frames[i])) known[frames[i]] = lines_at(frames[i]);
    for (const std::string& line : known[frames[i]]) text += (text.empty() ? " at " : " < ") + line;
  }
  return text;
}

}  // namespace sparsetile::model
