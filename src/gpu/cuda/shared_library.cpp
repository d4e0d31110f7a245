#include "gpu/cuda/shared_library.h"

#include <link.h>

#include <algorithm>

namespace sparsetile::gpu {

namespace fs = std::filesystem;

std::vector<fs::path> package_folders() {
  std::error_code ignored;
  std::vector<fs::path> binaries{fs::read_symlink("/proc/self/exe", ignored)};
  dl_iterate_phdr(
      [](dl_phdr_info* loaded, std::size_t, void* list) {
        static_cast<std::vector<fs::path>*>(list)->emplace_back(loaded->dlpi_name);
        return 0;
      },
      &binaries);

  std::vector<fs::path> folders;
  for (fs::path path : binaries) {
    for (; path.has_relative_path(); path = path.parent_path()) {
      const bool holds_packages =
          path.filename() == "site-packages" || path.filename() == "dist-packages";
      if (holds_packages && std::find(folders.begin(), folders.end(), path) == folders.end()) {
        folders.push_back(path);
      }
    }
  }
  return folders;
}

}  // namespace sparsetile::gpu
