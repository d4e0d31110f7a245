#include "compiler.h"

#include <dlfcn.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "core/errors.h"
#include "gpu/kernel_source.h"

namespace sparsetile::model {
namespace {

namespace fs = std::filesystem;

/// A folder of this process's own, so that several can fill the cache together.
class Scratch {
 public:
  Scratch() { fs::create_directories(path_); }
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  fs::path operator/(const char* name) const { return path_ / name; }

  std::string read(const char* name) const {
    std::ifstream file(path_ / name);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  void run_compiler(const gpu::KernelSpec& spec, const char* arguments) const {
    const std::string command = fmt::format("cd '{}' && {} {} 2> log", path_.string(),
                                            SPARSETILE_MODEL_COMPILER, arguments);
    if (std::system(command.c_str()) != 0) {
      fail<DeviceError>("load_kernel", "{} does not compile for the host:\n{}", spec.function,
                        read("log"));
    }
  }

 private:
  fs::path path_ = fs::path(SPARSETILE_MODEL_CACHE) / fmt::format("scratch-{}", getpid());
};

}  // namespace

EntryPoint compile_for_host(const gpu::KernelSpec& spec, int architecture) {
  const Scratch scratch;
  std::ofstream(scratch / "kernel.cpp") << gpu::kernel_source(spec, architecture);
  // The preprocessed text is the key, so an edit to any header rebuilds just the kernels with it.
  scratch.run_compiler(spec, "-E -fno-working-directory kernel.cpp -o kernel.ii");
  const std::string key = scratch.read("kernel.ii") + SPARSETILE_MODEL_COMPILER;
  const fs::path library =
      fs::path(SPARSETILE_MODEL_CACHE) /
      fmt::format("{}-{:016x}.so", spec.name, XXH3_64bits(key.data(), key.size()));
  if (!fs::exists(library)) {
    scratch.run_compiler(spec, "-shared kernel.ii -o kernel.so");
    fs::rename(scratch / "kernel.so", library);
  }
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle == nullptr ? nullptr : dlsym(handle, spec.name.c_str());
  if (entry == nullptr) fail<DeviceError>("load_kernel", "{}", dlerror());
  return reinterpret_cast<EntryPoint>(entry);
}

}  // namespace sparsetile::model
