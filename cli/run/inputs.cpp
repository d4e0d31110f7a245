#include "run/inputs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <optional>

#include "core/errors.h"
#include "io/npy.h"
#include "io/safetensors.h"

namespace sparsetile::cli {
namespace {

constexpr std::string_view kZipMagic = "PK\x03\x04";

struct Source {
  std::optional<std::string> name;
  std::string path;
};

/// `name=file`, unless the '=' is part of a path.
Source split_argument(const std::string& argument) {
  const std::size_t equals = argument.find('=');
  std::error_code ignored;
  if (equals == std::string::npos || argument.find('/') < equals ||
      std::filesystem::exists(argument, ignored)) {
    return {std::nullopt, argument};
  }
  return {argument.substr(0, equals), argument.substr(equals + 1)};
}

bool contains(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

std::vector<io::StoredTensor> read_headers(const std::string& argument,
                                           const std::vector<std::string>& names) {
  const auto [name, path] = split_argument(argument);
  if (name && !contains(names, *name)) {
    fail(argument, "is no file, and '{}' is not one of the names {}", *name,
         fmt::join(names, ", "));
  }
  if (path.empty()) fail("run", "the input '{}' names no file", argument);
  const auto file = std::make_shared<const io::InputFile>(path);
  const std::string start =
      file->read(0, std::min<std::uint64_t>(file->size(), io::kNpyMagic.size()), "the magic");

  if (start == io::kNpyMagic) {
    const std::string tensor_name = name.value_or(std::filesystem::path(path).stem().string());
    if (!contains(names, tensor_name)) {
      fail(path, "an npy file needs a name: write NAME={} with one of {}", path,
           fmt::join(names, ", "));
    }
    return {io::read_npy_header(file, tensor_name)};
  }
  if (start.starts_with(kZipMagic)) {
    fail(path, "is a zip archive, as savez and torch.save write; expected safetensors or npy");
  }
  if (name) fail(path, "is not an npy file; give a safetensors file without '{}='", *name);
  return io::read_safetensors_header(file);
}

}  // namespace

Inputs::Inputs(const std::vector<std::string>& arguments, const std::vector<std::string>& names) {
  for (const std::string& argument : arguments) {
    for (const io::StoredTensor& tensor : read_headers(argument, names)) {
      const auto [earlier, is_new] = tensors_.emplace(tensor.name, tensor);
      if (!is_new && contains(names, tensor.name)) {
        fail("run", "tensor '{}' is given twice, in {} and in {}", tensor.name,
             earlier->second.file->path(), tensor.file->path());
      }
    }
  }
}

const io::StoredTensor& Inputs::get(const std::string& name) const {
  if (!has(name)) {
    fail("run", "tensor '{}' is missing; the inputs hold {}", name,
         tensors_.empty() ? "no tensors" : names_except({}));
  }
  return tensors_.at(name);
}

std::string Inputs::names_except(const std::vector<std::string>& used) const {
  constexpr std::size_t kMaxShown = 8;
  std::vector<std::string> shown;
  for (const auto& [name, tensor] : tensors_) {
    if (contains(used, name)) continue;
    if (shown.size() == kMaxShown) return fmt::format("{} and more", fmt::join(shown, ", "));
    shown.push_back(io::printable(name));
  }
  return fmt::format("{}", fmt::join(shown, ", "));
}

}  // namespace sparsetile::cli
