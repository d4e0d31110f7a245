#pragma once

#include <atomic>

#include "sparsetile/export.h"

/// What the stand-in for libcuda.so.1 reports, and what it has seen. It runs no kernel.
struct FakeDriver {
  int init_status = 0;
  int version = 13000;
  /// Of cuda:0 and cuda:1.
  int architectures[2] = {90, 75};

  std::atomic<int> loaded_modules = 0;
  /// Those loaded in a mode that would have failed a capture.
  std::atomic<int> loads_unsafe_in_capture = 0;
  std::atomic<int> dynamic_shared_limit = 0;
  std::atomic<int> early_launches = 0;
  std::atomic<int> pushed_contexts = 0;
};

SPARSETILE_API FakeDriver& fake_driver();
