#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "gpu/cuda/shared_library.h"

// The part of the CUDA driver API that we use, declared here so that building needs no toolkit.
// Handles and device addresses are pointers, and enumerations are ints.

namespace sparsetile::gpu {

enum class DeviceAttribute : int {
  kMultiprocessors = 16,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kMaxSharedBytesOptIn = 97,
};
enum class FunctionAttribute : int { kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8 };
enum class CaptureMode : int { kGlobal = 0, kRelaxed = 2 };

struct LaunchAttribute {
  static constexpr int kProgrammaticStreamSerialization = 6;

  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// Names an allocation for another process.
struct MemoryHandle {
  char bytes[64] = {};
};

/// The name and meaning of a driver's status.
std::string describe_status(void* library, int status);

/// Calling it throws DeviceError on failure; `status` leaves that to the caller.
template <class... Args>
class DriverCall : public Symbol<Args...> {
 public:
  DriverCall(void* library, const char* name) : Symbol<Args...>(library, name), library_(library) {}

  void operator()(Args... args) const {
    if (const int status = this->status(args...); status != 0) {
      fail<DeviceError>("cuda", "{} failed with {}", this->name(),
                        describe_status(library_, status));
    }
  }

 private:
  void* library_;
};

struct Driver {
  using Handle = void*;

  void* library;

  DriverCall<unsigned> init{library, "cuInit"};
  DriverCall<int*> version{library, "cuDriverGetVersion"};

  DriverCall<int*> device_count{library, "cuDeviceGetCount"};
  DriverCall<int*, int> device_at{library, "cuDeviceGet"};
  DriverCall<char*, int, int> device_name{library, "cuDeviceGetName"};
  DriverCall<int*, DeviceAttribute, int> device_attribute{library, "cuDeviceGetAttribute"};
  DriverCall<std::size_t*, int> device_memory{library, "cuDeviceTotalMem_v2"};

  DriverCall<Handle*, int> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  DriverCall<Handle*> current_context{library, "cuCtxGetCurrent"};
  DriverCall<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  DriverCall<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};
  DriverCall<Handle, unsigned> enable_peer_access{library, "cuCtxEnablePeerAccess"};

  DriverCall<Handle*, const void*> load_module{library, "cuModuleLoadData"};
  DriverCall<Handle*, Handle, const char*> find_function{library, "cuModuleGetFunction"};
  DriverCall<int*, FunctionAttribute, Handle> function_attribute{library, "cuFuncGetAttribute"};
  DriverCall<Handle, FunctionAttribute, int> set_function_attribute{library, "cuFuncSetAttribute"};
  // Function, three grid extents, three block extents, shared bytes, stream, parameters, extras.
  DriverCall<const LaunchConfig*, Handle, const void**, void**> launch{library, "cuLaunchKernelEx"};
  // Map, type, rank, base, extents, strides, box, steps, interleave, swizzle, L2 promotion, fill.
  DriverCall<void*, int, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*,
             const std::uint32_t*, const std::uint32_t*, int, int, int, int>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};

  DriverCall<void**, std::size_t> allocate{library, "cuMemAlloc_v2"};
  DriverCall<void*> free{library, "cuMemFree_v2"};
  DriverCall<void**, std::size_t, unsigned> allocate_host{library, "cuMemHostAlloc"};
  DriverCall<void*> free_host{library, "cuMemFreeHost"};
  DriverCall<void*, const void*, std::size_t, Handle> upload{library, "cuMemcpyHtoDAsync_v2"};
  DriverCall<void*, const void*, std::size_t, Handle> download{library, "cuMemcpyDtoHAsync_v2"};
  DriverCall<void*, unsigned char, std::size_t, Handle> set_bytes{library, "cuMemsetD8Async"};
  DriverCall<void*, unsigned, std::size_t, Handle> set_words{library, "cuMemsetD32Async"};

  DriverCall<MemoryHandle*, void*> make_memory_handle{library, "cuIpcGetMemHandle"};
  DriverCall<void**, MemoryHandle, unsigned> open_memory_handle{library, "cuIpcOpenMemHandle_v2"};
  DriverCall<void*> close_memory_handle{library, "cuIpcCloseMemHandle"};
  DriverCall<Handle, void*, std::uint32_t, unsigned> write_word{library, "cuStreamWriteValue32_v2"};

  DriverCall<Handle*, unsigned> create_stream{library, "cuStreamCreate"};
  DriverCall<Handle> synchronize_stream{library, "cuStreamSynchronize"};
  DriverCall<Handle> destroy_stream{library, "cuStreamDestroy_v2"};

  DriverCall<Handle*, unsigned> create_event{library, "cuEventCreate"};
  DriverCall<Handle, Handle> record_event{library, "cuEventRecord"};
  DriverCall<Handle> query_event{library, "cuEventQuery"};
  DriverCall<Handle> synchronize_event{library, "cuEventSynchronize"};
  DriverCall<Handle, Handle, unsigned> wait_for_event{library, "cuStreamWaitEvent"};
  DriverCall<float*, Handle, Handle> milliseconds_between{library, "cuEventElapsedTime"};
  DriverCall<Handle> destroy_event{library, "cuEventDestroy_v2"};

  DriverCall<CaptureMode*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  DriverCall<Handle, CaptureMode> begin_capture{library, "cuStreamBeginCapture_v2"};
  DriverCall<Handle, Handle*> end_capture{library, "cuStreamEndCapture"};
  DriverCall<Handle, int*> is_capturing{library, "cuStreamIsCapturing"};
  DriverCall<Handle*, Handle, unsigned long long> instantiate{library,
                                                              "cuGraphInstantiateWithFlags"};
  DriverCall<Handle, Handle> launch_graph{library, "cuGraphLaunch"};
  DriverCall<Handle> destroy_graph{library, "cuGraphDestroy"};
  DriverCall<Handle> destroy_executable{library, "cuGraphExecDestroy"};
};

/// The oldest CUDA that has tensor maps and compiles C++20.
inline constexpr int kOldestCudaMajor = 12;

struct CudaVersion {
  int major = 0;
  int minor = 0;
};

std::string to_string(CudaVersion version);

/// The newest CUDA that the driver runs, or 0.0 without one. Does not start the driver.
CudaVersion driver_version();

/// The started driver. Throws DeviceError, with the reason, when there is none or it is too old.
const Driver& driver();

}  // namespace sparsetile::gpu
