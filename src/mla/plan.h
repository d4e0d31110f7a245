#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "gpu/launch.h"
#include "mla/kernels/params.h"
#include "mla/problem.h"

namespace sparsetile::mla {

inline constexpr int kMaxGpuHeadDim = 576;
inline constexpr int kMaxGpuValueDim = 512;
inline constexpr int kGpuDimMultiple = 32;

/// All that decides which kernels a call compiles.
struct Variant {
  DType dtype = DType::kBFloat16;
  int head_dim = kMaxGpuHeadDim;
  int value_dim = kMaxGpuValueDim;
  int group_heads = 0;
  bool aligned_keys = true;
  PageFormat format = PageFormat::kPlain;
  /// The same as `format` for a call with one source.
  PageFormat extra_format = format;

  bool widens() const { return format != PageFormat::kPlain || extra_format != PageFormat::kPlain; }

  friend auto operator<=>(const Variant&, const Variant&) = default;
};

/// One launch of the narrow or the wide kernel. Members that end in `_at` are workspace offsets.
struct Pass {
  bool wide = false;
  bool portable = false;
  Tiling tiling{};
  gpu::Grid grid;
  std::optional<std::size_t> counters_at{};
  std::optional<std::size_t> list_at{};
};

/// The extra work of a call whose neighbouring queries may share a gather.
struct Sharing {
  Pass pass;
  int capacity = 0;
  bool short_rows = false;
  int union_shared_bytes = 0;
  std::size_t sizes_at = 0;
  std::size_t rows_at = 0;
  std::size_t masks_at = 0;
};

/// The extra work of a call whose lists are split among blocks.
struct Splitting {
  int teams = 0;
  int unit_cost = 1;
  int length = 0;
  /// Present when the device measures the units.
  std::optional<std::size_t> starts_at{};
  std::optional<std::size_t> owners_at{};
  std::size_t sums_at = 0;
  std::size_t softmax_at = 0;
  int join_cost = 0;
  /// Of kJoinShapes.
  int join_shape = 0;
  std::int64_t join_blocks = 0;
};

struct Plan {
  Variant variant;
  /// Takes every query that `sharing` leaves.
  Pass pass;
  std::optional<Sharing> sharing;
  std::optional<Splitting> splitting;
  /// Packed copies, for layouts whose rows are not contiguous and aligned.
  std::optional<std::size_t> q_at;
  std::optional<std::size_t> out_at;
  std::size_t workspace_bytes = 0;
};

/// Throws Unsupported for a call past the GPU's limits.
Plan make_plan(const Problem& problem, const gpu::DeviceFacts& facts);

/// `context` has the plan's workspace.
void run_on_gpu(const Problem& problem, const Plan& plan, const Context& context);

/// `q` or `out` as the kernels see it: [B, S, G, H / G, columns].
Tensor split_heads(const Tensor& tensor, std::int64_t groups);

/// The columns of the narrow kernel for this many heads in a group; 0 where the wide one runs.
int narrow_heads(int group_heads);

/// The rows of the wide kernel.
int wide_rows(const gpu::DeviceFacts& facts);

/// Whether the portable kernel takes tiles of so many rows. Few heads over FP8 rows are bound by
/// the widening, for which it has more warps, so Hopper uses it for those too.
bool is_portable(const Variant& variant, int rows, const gpu::DeviceFacts& facts);

struct KernelSet {
  gpu::KernelSpec narrow;
  gpu::KernelSpec wide;
  gpu::KernelSpec unions;
  gpu::KernelSpec work_lists;
  gpu::KernelSpec spans;
  std::array<gpu::KernelSpec, kJoinShapeCount> joins;
};

/// Built once for each variant and kind of card.
const KernelSet& kernel_set(const Variant& variant, const gpu::DeviceFacts& facts);

/// Every kernel that a call of this variant may launch, staging copies aside.
std::vector<gpu::KernelSpec> kernels_for(const Variant& variant, int architecture);

}  // namespace sparsetile::mla
