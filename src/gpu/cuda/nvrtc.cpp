#include "gpu/cuda/nvrtc.h"

#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

namespace sparsetile::gpu {
namespace {

namespace fs = std::filesystem;

constexpr int kNewestCudaMajor = 13;
constexpr int kOpenMode = RTLD_NOW | RTLD_LOCAL;

/// Where one major version may be, in order of preference.
std::vector<fs::path> candidates(int major) {
  const std::string file = fmt::format("libnvrtc.so.{}", major);
  std::vector<fs::path> paths;
  for (const fs::path& packages : package_folders()) {
    const std::string wheel = major == 12 ? "cuda_nvrtc" : fmt::format("cu{}", major);
    paths.push_back(packages / "nvidia" / wheel / "lib" / file);
  }
  if (const char* toolkit = std::getenv("CUDA_HOME"); toolkit != nullptr && *toolkit != '\0') {
    paths.push_back(fs::path(toolkit) / "lib64" / file);
  }
  paths.emplace_back(file);
  paths.push_back(fs::path("/usr/local/cuda/lib64") / file);
  return paths;
}

void* open_major(int major) {
  // One that the process has loaded already comes first: two copies would share their builtins.
  void* library = dlopen(fmt::format("libnvrtc.so.{}", major).c_str(), kOpenMode | RTLD_NOLOAD);
  for (const fs::path& path : candidates(major)) {
    if (library == nullptr) {
      library = dlopen(path.c_str(), kOpenMode);
    }
  }
  return library;
}

void* open_library(int newest_major) {
  if (const char* named = std::getenv("SPARSETILE_NVRTC"); named != nullptr && *named != '\0') {
    void* library = dlopen(named, kOpenMode);
    if (library == nullptr) {
      fail<DeviceError>("cuda", "SPARSETILE_NVRTC names no NVRTC library ({})", loader_error());
    }
    return library;
  }
  for (int major = newest_major; major >= kOldestCudaMajor; --major) {
    if (void* library = open_major(major)) {
      return library;
    }
  }
  fail<DeviceError>("cuda",
                    "the kernel compiler NVRTC (libnvrtc.so.{}) was not found; run `pip install "
                    "nvidia-cuda-nvrtc{}`, or set CUDA_HOME or SPARSETILE_NVRTC",
                    newest_major, newest_major == 12 ? "-cu12" : "");
}

Nvrtc open_nvrtc() {
  const int driver_major = driver_version().major;
  const bool has_driver = driver_major >= kOldestCudaMajor;
  Nvrtc opened{
      open_library(has_driver ? std::min(driver_major, kNewestCudaMajor) : kNewestCudaMajor)};
  link_map* loaded = nullptr;
  if (dlinfo(opened.library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0) {
    opened.path = loaded->l_name;
  }

  const Symbol<int*, int*> read_version(opened.library, "nvrtcVersion");
  CudaVersion& version = opened.version;
  if (!read_version.exists() || read_version.status(&version.major, &version.minor) != 0 ||
      version.major < kOldestCudaMajor) {
    fail<DeviceError>("cuda", "{} is not NVRTC {}.0 or newer", opened.path.string(),
                      kOldestCudaMajor);
  }
  if (has_driver && version.major > driver_major) {
    fail<DeviceError>("cuda", "{} is NVRTC {}, but the driver runs only CUDA {}",
                      opened.path.string(), to_string(version), driver_major);
  }

  // NVRTC opens its builtins by name alone, which finds a wheel's only if they are loaded already.
  const std::string builtins = "libnvrtc-builtins.so." + to_string(version);
  dlopen((opened.path.parent_path() / builtins).c_str(), kOpenMode);
  return opened;
}

}  // namespace

const Nvrtc& nvrtc() {
  static const Nvrtc& opened = *new Nvrtc(open_nvrtc());
  return opened;
}

}  // namespace sparsetile::gpu
