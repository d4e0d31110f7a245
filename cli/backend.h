#pragma once

#include <cstdint>
#include <string>

#include "sparsetile/runtime.h"
#include "sparsetile/tensor.h"

namespace sparsetile::cli {

enum class DeviceChoice : std::uint8_t { kAuto, kCpu, kCuda };

/// The device that a command runs on.
struct Backend {
  Device device;
  /// The card's name, or the CPU's instruction set and threads.
  std::string name;
  /// Why `--device auto` did not take a GPU; empty otherwise.
  std::string why_not_gpu;

  /// On a GPU, the kernels in use, as `describe_path` gives them.
  std::string path{};
  /// Whether SPARSETILE_ARCH makes the card run as another.
  bool forced = false;

  bool is_gpu() const { return device.type == DeviceType::kCuda; }
  /// Such as "cuda:0 (NVIDIA H100 80GB HBM3)".
  std::string description() const;
};

/// Takes the first supported card, unless the choice is the CPU. Throws Unsupported when the
/// choice is CUDA and there is none.
Backend choose_backend(DeviceChoice choice);

/// Such as "hopper path", or "portable path as sm_89, by SPARSETILE_ARCH".
std::string describe_path(const CardInfo& card);

Backend cpu_backend(std::string why_not_gpu = {});

void print_backend(const Backend& backend);

}  // namespace sparsetile::cli
