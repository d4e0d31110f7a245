#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/launch.h"
#include "mask/kernels/params.h"
#include "mask/sequences.h"
#include "sparsetile/mask.h"

namespace sparsetile::mask {

/// Block lists to fill: from `function`, or if that is null from `given`.
struct Build {
  Device device;
  Blocks blocks{};
  Planes planes{};
  Batch batch{};
  const MaskFunction* function = nullptr;
  GivenBlocks given{};

  /// How many rows are worked out.
  std::int64_t rows() const { return std::int64_t{planes.batch} * planes.heads * blocks.rows; }
};

/// The arrangement of lists, before they have memory.
struct Layout {
  Blocks blocks{};
  std::int64_t rows = 0;  // of all sequences and heads

  explicit Layout(const MaskShape& shape);
  /// For the sequences of a ragged batch, which `shape` counts and whose rows it sums.
  static Layout packed(const MaskShape& shape);

  /// A multiple of 16.
  std::int64_t bytes() const;
  Blocks in(void* memory) const;
};

/// Whether the function's blocks can differ between the sequences of the batch.
bool varies_by_sequence(const MaskFunction& function, const Batch& batch);

void build_on_cpu(const Build& build);
void build_on_gpu(const Build& build, void* stream);

inline void run(const Build& build, void* stream) {
  if (build.rows() == 0) return;
  build.device.type == DeviceType::kCpu ? build_on_cpu(build) : build_on_gpu(build, stream);
}

/// The kernel that builds from this function, or from given blocks if it is null.
gpu::KernelSpec build_kernel(const MaskFunction* function);

}  // namespace sparsetile::mask
