#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "attention/kernels/tiles.h"
#include "attention/problem.h"
#include "gpu/launch.h"

namespace sparsetile::attn {

/// All that decides which kernel a call compiles, but for its functions.
struct Variant {
  DType dtype = DType::kBFloat16;
  int head_dim = 0;
  int value_dim = 0;
  /// Whether the copy engine loads q, and k and v. It loads q only if it loads all three.
  bool aligned_queries = true;
  bool aligned_keys = true;
  Scaling scaling = Scaling::kPositive;
  /// As in KeyForm.
  bool e4m3 = false;
  bool rotated = false;
  /// As in gpu::DeviceFacts. Only Hopper has the copy engine.
  int architecture = gpu::kHopper;
  int shared_bytes = gpu::shared_bytes_of(architecture);

  friend auto operator<=>(const Variant&, const Variant&) = default;
};

/// Members that end in `_at` are workspace offsets. The tickets come first.
struct Plan {
  Variant variant;
  Tiles tiles{};
  // As in the kernels' parameters.
  Packing single{};
  Packing packed{};
  int box_keys = 0;
  int parts = 1;
  int capacity = 0;
  std::int64_t plane_tiles = 0;
  int head_start_sequences = 0;
  int head_start_keys = 0;
  float passing_steps = 0;
  Partials partials{};  // without its addresses
  OneRound one_round{};

  /// Not launched for one round.
  gpu::Grid schedule;
  gpu::Grid attend;
  /// No blocks if the call splits nothing.
  gpu::Grid join{0};

  std::size_t sections_at = 0;
  std::size_t jobs_at = 0;
  std::size_t tiles_at = 0;
  std::size_t joins_at = 0;
  std::size_t partial_sums_at = 0;
  std::size_t partial_softmax_at = 0;
  /// 0 if the runs need no workspace.
  std::size_t runs_at = 0;
  std::size_t workspace_bytes = 0;
};

/// Tiles for any sizes from 1 to kMaxHeadDim. An item takes `width` columns of the
/// values, so wider values are cut into parts, each of which works the scores out again.
Tiles plan_tiles(const Variant& variant);

/// Throws Unsupported for a call past the GPU's limits.
Plan make_plan(const Problem& problem, const gpu::DeviceFacts& facts);

/// As Source::unit.
int unit_of(const Tensor& tensor);

/// `[B, L, H, columns]` as TensorLoader's map sees it.
struct SlidingRows {
  Tensor view;
  Spacing spacing;
};

/// For boxes of `rows` rows. Nothing if the copy engine cannot address the tensor.
std::optional<SlidingRows> sliding_rows(const Tensor& tensor, int rows);

/// Queues the kernel that lists the call's work in the workspace. Needs a DeviceScope.
ScheduleParams queue_schedule(const Problem& problem, const Plan& plan, const Context& context);

const gpu::KernelSpec& schedule_kernel();
const gpu::KernelSpec& join_kernel();

/// `functions` is the text of `mask::cuda_source`, or empty.
gpu::KernelSpec attend_kernel(const Variant& variant, const std::string& functions = {});

/// The same, built once for each variant and text. Either function may be null.
const gpu::KernelSpec& kept_attend_kernel(const Variant& variant, const MaskFunction* mask,
                                          const ScoreFunction* score);

}  // namespace sparsetile::attn
