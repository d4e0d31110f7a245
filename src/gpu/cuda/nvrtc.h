#pragma once

#include <cstddef>
#include <filesystem>

#include "gpu/cuda/driver.h"
#include "gpu/cuda/shared_library.h"

namespace sparsetile::gpu {

/// The part of NVRTC's API that we use.
struct Nvrtc {
  using Program = void*;
  using Texts = const char* const*;

  void* library;
  CudaVersion version{};
  std::filesystem::path path{};

  Symbol<int*> architecture_count{library, "nvrtcGetNumSupportedArchs"};
  Symbol<int*> architectures{library, "nvrtcGetSupportedArchs"};
  // Program, source, its name, the number of headers, their texts, their names.
  Symbol<Program*, const char*, const char*, int, Texts, Texts> create{library,
                                                                       "nvrtcCreateProgram"};
  Symbol<Program, int, Texts> compile{library, "nvrtcCompileProgram"};
  Symbol<Program, std::size_t*> log_size{library, "nvrtcGetProgramLogSize"};
  Symbol<Program, char*> log{library, "nvrtcGetProgramLog"};
  Symbol<Program, std::size_t*> cubin_size{library, "nvrtcGetCUBINSize"};
  Symbol<Program, char*> cubin{library, "nvrtcGetCUBIN"};
  Symbol<Program*> destroy{library, "nvrtcDestroyProgram"};
};

/// The file that SPARSETILE_NVRTC names, or else the newest major version whose code the driver
/// runs. Throws DeviceError, saying what to install, when there is none.
const Nvrtc& nvrtc();

}  // namespace sparsetile::gpu
