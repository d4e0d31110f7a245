#include "gpu/cuda/driver.h"

namespace sparsetile::gpu {
namespace {

struct DriverLibrary {
  void* handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  std::string error = handle == nullptr ? loader_error() : "";
};

const DriverLibrary& driver_library() {
  static const DriverLibrary library;
  return library;
}

Driver start_driver() {
  const DriverLibrary& library = driver_library();
  if (library.handle == nullptr) {
    fail<DeviceError>("cuda", "no NVIDIA driver is installed ({})", library.error);
  }
  const Driver started{library.handle};
  started.init(0);
  if (const CudaVersion version = driver_version(); version.major < kOldestCudaMajor) {
    fail<DeviceError>("cuda", "the driver runs CUDA {}, expected {}.0 or newer", to_string(version),
                      kOldestCudaMajor);
  }
  return started;
}

}  // namespace

std::string describe_status(void* library, int status) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (Symbol<int, const char**>(library, "cuGetErrorName").status(status, &name) != 0 ||
      Symbol<int, const char**>(library, "cuGetErrorString").status(status, &meaning) != 0) {
    return fmt::format("status {}", status);
  }
  return fmt::format("{} ({})", name, meaning);
}

std::string to_string(CudaVersion version) {
  return fmt::format("{}.{}", version.major, version.minor);
}

CudaVersion driver_version() {
  void* library = driver_library().handle;
  int number = 0;
  if (library == nullptr || Driver{library}.version.status(&number) != 0) {
    return {};
  }
  return {.major = number / 1000, .minor = number % 1000 / 10};
}

const Driver& driver() {
  static const Driver started = start_driver();
  return started;
}

}  // namespace sparsetile::gpu
