#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>
#include <vector>

#include "core/errors.h"

namespace sparsetile::gpu {

/// A C function that returns a status, from a library opened at run time and never closed.
template <class... Args>
class Symbol {
 public:
  Symbol(void* library, const char* name)
      : function_(reinterpret_cast<int (*)(Args...)>(dlsym(library, name))), name_(name) {}

  const char* name() const { return name_; }
  bool exists() const { return function_ != nullptr; }

  int status(Args... args) const {
    if (!exists()) {
      fail<DeviceError>("cuda", "the installed libraries have no function {}", name_);
    }
    return function_(args...);
  }

 private:
  int (*function_)(Args...);
  const char* name_;
};

/// Why this thread's last `dlopen` failed.
inline std::string loader_error() {
  const char* message = dlerror();
  return message == nullptr ? "no reason given" : message;
}

/// The Python package folders that hold this program or a library that it has loaded: ours,
/// PyTorch's and so on. NVIDIA's wheels lie in the same folders.
std::vector<std::filesystem::path> package_folders();

}  // namespace sparsetile::gpu
