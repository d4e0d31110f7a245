#include "moe/transports/cuda/nccl.h"

#include <cstdlib>

#include "gpu/cuda/driver.h"

namespace sparsetile::moe {
namespace {

void* find_nccl() {
  constexpr int kOpenMode = RTLD_NOW | RTLD_LOCAL;
  constexpr const char* kFile = "libnccl.so.2";
  if (const char* named = std::getenv("SPARSETILE_NCCL"); named != nullptr && *named != '\0') {
    if (void* library = dlopen(named, kOpenMode)) return library;
    fail<DeviceError>("nccl", "SPARSETILE_NCCL names no library ({})", gpu::loader_error());
  }
  if (void* library = dlopen(kFile, kOpenMode | RTLD_NOLOAD)) return library;
  for (const std::filesystem::path& packages : gpu::package_folders()) {
    if (void* library = dlopen((packages / "nvidia/nccl/lib" / kFile).c_str(), kOpenMode)) {
      return library;
    }
  }
  if (void* library = dlopen(kFile, kOpenMode)) return library;
  fail<DeviceError>("nccl",
                    "a group of several nodes needs NCCL ({}), which was not found; run `pip "
                    "install nvidia-nccl-cu{}`, or set SPARSETILE_NCCL",
                    kFile, gpu::driver_version().major == 12 ? 12 : 13);
}

Nccl open_nccl() {
  const Nccl opened{find_nccl()};
  int version = 0;
  if (!opened.version.exists() || opened.version.status(&version) != 0 ||
      version < Nccl::kOldestVersion) {
    fail<DeviceError>("nccl", "the library that was found is not NCCL 2.17 or newer");
  }
  return opened;
}

}  // namespace

std::string Nccl::describe(int status) const {
  const auto meaning = reinterpret_cast<const char* (*)(int)>(dlsym(library, "ncclGetErrorString"));
  const auto detail = reinterpret_cast<const char* (*)(Handle)>(dlsym(library, "ncclGetLastError"));
  const std::string_view complaint = detail(nullptr);
  return complaint.empty() ? meaning(status) : fmt::format("{}: {}", meaning(status), complaint);
}

void Nccl::require(const char* call, int status) const {
  if (status != 0) fail<DeviceError>("nccl", "{} failed with {}", call, describe(status));
}

const Nccl& nccl() {
  static const Nccl opened = open_nccl();
  return opened;
}

}  // namespace sparsetile::moe
