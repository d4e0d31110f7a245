#include "mask/program.h"

#include <unordered_map>

#include "mask/cuda.h"
#include "mask/lower.h"

namespace sparsetile::mask {
namespace {

/// Functions whose numbers change on every call must not fill the memory.
constexpr std::size_t kRememberedPrograms = 256;

}  // namespace

std::vector<bool> needed_for(const Program& program, int root) {
  std::vector<bool> needed(program.nodes.size());
  needed[root] = true;
  for (int index = root; index >= 0; --index) {
    if (!needed[index]) continue;
    for (const int input : program.nodes[index].inputs()) needed[input] = true;
  }
  return needed;
}

std::shared_ptr<const Program> program_for(bool is_score, std::string_view steps,
                                           std::span<const Tensor> tables) {
  // One for each thread needs no lock, which a forked child could find held.
  thread_local std::unordered_map<std::string, std::shared_ptr<const Program>> programs;
  std::string key = std::to_string(tables.size()) + (is_score ? 's' : 'm');
  for (const Tensor& table : tables) {
    key += static_cast<char>(table.dtype);
    key += static_cast<char>(table.rank());
  }
  key += steps;
  if (const auto found = programs.find(key); found != programs.end()) return found->second;

  auto program = std::make_shared<Program>(lower(is_score, steps, tables));
  print_as_cuda(*program);
  if (programs.size() == kRememberedPrograms) programs.clear();
  return programs[key] = std::move(program);
}

}  // namespace sparsetile::mask
