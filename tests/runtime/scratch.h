#pragma once

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "../support/scoped_variable.h"

namespace sparsetile::test {

/// An empty folder that is the kernel cache until the scope ends.
class ScratchCache {
 public:
  ScratchCache() = default;
  ~ScratchCache() { std::filesystem::remove_all(folder_); }
  ScratchCache(const ScratchCache&) = delete;
  ScratchCache& operator=(const ScratchCache&) = delete;

  const std::filesystem::path& folder() const { return folder_; }

  std::vector<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder_), std::filesystem::directory_iterator()};
  }

 private:
  static std::filesystem::path make_folder() {
    std::string name = std::filesystem::temp_directory_path() / "sparsetile-cache-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
    return name;
  }

  std::filesystem::path folder_ = make_folder();
  ScopedVariable variable_{"SPARSETILE_CACHE_DIR", folder_.c_str()};
};

}  // namespace sparsetile::test
