#include "fake_driver.h"

#include <cstdio>
#include <utility>
#include <vector>

FakeDriver& fake_driver() {
  static FakeDriver driver;
  return driver;
}

namespace {

constexpr int kRelaxedCapture = 2;
thread_local int capture_mode = 0;
thread_local std::vector<void*> contexts{nullptr};

struct LaunchConfig {
  unsigned extents_and_shared_bytes[7];
  void* stream;
  void* attributes;
  unsigned attribute_count;
};

template <class T>
int answer(T* result, T value) {
  *result = value;
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned) { return fake_driver().init_status; }
int cuDriverGetVersion(int* version) { return answer(version, fake_driver().version); }
int cuGetErrorName(int, const char** name) { return answer(name, "CUDA_ERROR_NO_DEVICE"); }
int cuGetErrorString(int, const char** meaning) { return answer(meaning, "no card"); }

int cuDeviceGetCount(int* count) { return answer(count, 2); }
int cuDeviceGet(int* handle, int device) { return answer(handle, device); }
int cuDeviceTotalMem_v2(std::size_t* bytes, int) { return answer(bytes, std::size_t{80} << 30); }

int cuDeviceGetName(char* name, int size, int device) {
  std::snprintf(name, size, "Card %d", device);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 16:
      return answer(value, 132);
    case 75:
      return answer(value, fake_driver().architectures[device] / 10);
    case 76:
      return answer(value, fake_driver().architectures[device] % 10);
    case 97:
      return answer(value, 232448);
    default:
      return 1;
  }
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return answer<void*>(context, &fake_driver().architectures[device]);
}

int cuCtxGetCurrent(void** context) { return answer(context, contexts.back()); }

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(context);
  ++fake_driver().pushed_contexts;
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = contexts.back();
  contexts.pop_back();
  --fake_driver().pushed_contexts;
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int cuModuleLoadData(const void** module, const void* image) {
  ++fake_driver().loaded_modules;
  fake_driver().loads_unsafe_in_capture += capture_mode != kRelaxedCapture;
  return contexts.back() == nullptr ? 1 : answer(module, image);
}

int cuModuleGetFunction(void** function, void* module, const char*) {
  return answer(function, module);
}

int cuFuncGetAttribute(int* static_shared_bytes, int, void*) {
  return answer(static_shared_bytes, 1024);
}

int cuFuncSetAttribute(void*, int, int value) {
  fake_driver().dynamic_shared_limit = value;
  return 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, void*, void**, void**) {
  fake_driver().early_launches += static_cast<int>(config->attribute_count);
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop
