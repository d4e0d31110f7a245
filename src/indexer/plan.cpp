#include "indexer/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"

namespace sparsetile::indexer {
namespace {

constexpr std::int64_t kMaxCount = std::int64_t{1} << 30;
/// The kernel multiplies a column by its stride in bytes with one 32-bit instruction.
constexpr std::int64_t kMaxScoreStride = (1 << 29) - 1;
constexpr std::size_t kWorkspaceAlignment = 256;

constexpr int kColumnsPerSample = 64;
constexpr int kMaxCapacity = 24576;
constexpr int kMaxSharedRows = 64;
/// The scratch that is kept for the lists of shared rows.
constexpr std::size_t kListBytes = std::size_t{16} << 20;
constexpr std::int64_t kPitchMultiple = kBlockKeys;

static_assert(kMaxColumns == 1 << kPositionBits && kMaxSharedRows <= kSelectThreads);

template <int kSlabs>
int storage_bytes(const gpu::DeviceFacts& facts) {
  using Small = PortableStorage<kSlabs, kSmallRingBytes>;
  using Large = PortableStorage<kSlabs, kLargeRingBytes>;
  static_assert(sizeof(HopperStorage<kSlabs>) <= gpu::shared_bytes_of(gpu::kHopper) &&
                sizeof(Small) <= gpu::shared_bytes_of(gpu::kAda) &&
                sizeof(Large) <= sizeof(PortableStorage<1, kLargeRingBytes>));
  if (facts.is_hopper()) return sizeof(HopperStorage<kSlabs>);
  return ring_bytes(facts) == kSmallRingBytes ? sizeof(Small) : sizeof(Large);
}

void check_count(std::string_view operation, std::string_view name, std::int64_t count) {
  if (count > kMaxCount) {
    fail<Unsupported>(operation, "there are {} {}, expected at most {} on the GPU", count, name,
                      kMaxCount);
  }
}

/// Room for the candidates of the longest window, unless their number is far above its mean.
int capacity_for(int k, int samples, int columns, int room) {
  if (columns <= kShortColumns) return samples / 2;
  const auto plus_margin = [](double mean) {
    return mean + kSampleDeviations * (std::sqrt(mean) + 1);
  };
  const double step = static_cast<double>(columns) / samples;
  const double most = std::min<double>(plus_margin(plus_margin(k / step)) * step, columns);
  return std::clamp(static_cast<int>(most), samples / 2, room);
}

SelectionPlan plan_selection(std::int64_t launch_rows, std::int64_t columns, std::int64_t k,
                             std::int64_t pitch, const gpu::DeviceFacts& facts) {
  SelectionPlan plan{.launch_rows = static_cast<int>(launch_rows),
                     .blocks = static_cast<int>(launch_rows),
                     .pitch = pitch};
  const auto length = static_cast<int>(columns);
  constexpr int kFixedBytes = sizeof(SelectStorage);
  constexpr int kRoomMultiple = kSampleMultiple / 2;
  const int fitting = (facts.shared_bytes - kFixedBytes) / int{sizeof(Candidate)};
  const int room = std::min(fitting / kRoomMultiple * kRoomMultiple, kMaxCapacity);
  plan.samples =
      std::clamp(round_up(length / kColumnsPerSample, kSampleMultiple), kSampleMultiple, 2 * room);
  plan.capacity = round_up(capacity_for(static_cast<int>(k), plan.samples, length, room), 4);
  plan.shared_bytes = kFixedBytes + plan.capacity * int{sizeof(Candidate)};
  // Blocks that start early would pair up on the multiprocessors that are free first.
  plan.alone = launch_rows <= facts.multiprocessors;
  if (plan.alone) {
    plan.shared_bytes = std::max(plan.shared_bytes, facts.shared_bytes / 2);
  }
  plan.workspace_bytes = launch_rows * pitch * sizeof(float);

  if (length < kMinSharedColumns || launch_rows > kMaxSharedRows) return plan;
  const std::size_t meetings_at = round_up(plan.workspace_bytes, kWorkspaceAlignment);
  const std::size_t lists_at =
      round_up(meetings_at + launch_rows * sizeof(Meeting), kWorkspaceAlignment);
  const std::size_t list_bytes = plan.capacity * sizeof(Candidate);
  const auto with_room =
      static_cast<std::int64_t>((plan.workspace_bytes + kListBytes - lists_at) / list_bytes);
  const std::int64_t most_blocks = std::min<std::int64_t>(facts.multiprocessors, with_room);
  const std::int64_t parts = std::min({most_blocks - launch_rows + 1, std::int64_t{kMaxParts},
                                       columns / std::max(kBlockColumns, plan.samples)});
  if (parts < 2) return plan;
  plan.blocks = static_cast<int>(std::min(most_blocks, launch_rows * parts));
  plan.parts = static_cast<int>(parts);
  plan.meetings_at = meetings_at;
  plan.lists_at = lists_at;
  plan.workspace_bytes = lists_at + plan.blocks * list_bytes;
  return plan;
}

/// Whether `variant` is the general form of a kernel that has others.
bool has_special_forms(const Variant& variant, const gpu::DeviceFacts& facts) {
  return facts.is_hopper() && variant == Variant{DType::kFloat8E4M3, 1, 64};
}

Variant variant_for(std::string_view operation, const Scoring& scoring,
                    const gpu::DeviceFacts& facts) {
  const DType dtype = scoring.q.dtype;
  if (dtype == DType::kFloat32) {
    fail<Unsupported>(operation,
                      "q is float32, expected float8_e4m3fn, bfloat16 or float16 on the GPU");
  }
  if (scoring.head_dim() > kMaxGpuKeyBytes / size_of(dtype)) {
    fail<Unsupported>(operation, "the head size is {}, expected at most {} for {} on the GPU",
                      scoring.head_dim(), kMaxGpuKeyBytes / size_of(dtype), to_string(dtype));
  }
  check_count(operation, "queries", scoring.rows());
  check_count(operation, "pages", scoring.keys.pages);
  if (scoring.block_table) check_count(operation, "sequences", scoring.block_table->shape[0]);
  const auto bytes = static_cast<unsigned>(scoring.head_dim() * size_of(dtype));
  Variant variant{
      dtype, static_cast<int>(std::bit_ceil(ceil_div(bytes, unsigned{device::kSlabRowBytes}))),
      static_cast<int>(std::bit_ceil(std::max(static_cast<unsigned>(scoring.heads()), 32U)))};
  if (has_special_forms(variant, facts) && scoring.queries() == 1) {
    variant.form = ScoringForm::kNarrow;
  }
  return variant;
}

}  // namespace

int scoring_rows(const gpu::DeviceFacts& facts) {
  return facts.is_hopper() ? kHopperLaunchRows : kPortableLaunchRows;
}

int ring_bytes(const gpu::DeviceFacts& facts) {
  constexpr int kLargeStorageBytes = sizeof(PortableStorage<1, kLargeRingBytes>);
  if (facts.is_hopper()) return 0;
  return facts.shared_bytes < kLargeStorageBytes ? kSmallRingBytes : kLargeRingBytes;
}

gpu::Grid scoring_grid(const Variant& variant, std::int64_t rows, std::int64_t columns,
                       const gpu::DeviceFacts& facts) {
  const int bytes = variant.slabs == 1   ? storage_bytes<1>(facts)
                    : variant.slabs == 2 ? storage_bytes<2>(facts)
                                         : storage_bytes<kMaxKeySlabs>(facts);
  const std::int64_t blocks = rows * ceil_div<std::int64_t>(columns, kBlockKeys);
  return {std::clamp<std::int64_t>(blocks, 1, facts.multiprocessors), bytes};
}

Tensor key_tensor(const Scoring& scoring) { return scoring.keys.rows_as(scoring.q.dtype); }

int key_box_rows(const Scoring& scoring, const gpu::DeviceFacts& facts) {
  if (!facts.is_hopper()) return 0;
  const auto page_size = static_cast<unsigned>(scoring.block_table ? scoring.keys.page_size : 0);
  const int rows = 1 << std::countr_zero(page_size | kBlockKeys);
  return rows >= kMinBoxRows && gpu::fits_tensor_map(key_tensor(scoring)) ? rows : 0;
}

GpuPlan make_plan(const ScoresProblem& problem, const gpu::DeviceFacts& facts) {
  const Variant variant = variant_for("index_scores", problem.scoring, facts);
  const std::int64_t stride = gpu::make_view<3>(problem.scores).strides[2];
  if (std::abs(stride) > kMaxScoreStride) {
    fail<Unsupported>("index_scores", "scores has columns {} apart, expected at most {} on the GPU",
                      stride, kMaxScoreStride);
  }
  return {.variant = variant};
}

GpuPlan make_plan(const TopKProblem& problem, const gpu::DeviceFacts& facts) {
  const std::int64_t rows = problem.scores.shape[0] * problem.scores.shape[1];
  check_count("top_k", "rows", rows);
  return {.selection =
              plan_selection(rows, problem.scores.shape[2], problem.picks.shape[2], 0, facts)};
}

GpuPlan make_plan(const SelectProblem& problem, const gpu::DeviceFacts& facts) {
  const Scoring& scoring = problem.scoring;
  Variant variant = variant_for("select_tokens", scoring, facts);
  const std::int64_t pitch = round_up(std::max<std::int64_t>(scoring.columns(), 1), kPitchMultiple);
  const std::size_t row_bytes = pitch * sizeof(float);
  const bool may_share = kMaxScratchBytes / row_bytes <= 2 * kMaxSharedRows;
  const auto most_rows = std::min<std::int64_t>(
      scoring_rows(facts),
      static_cast<std::int64_t>((kMaxScratchBytes - (may_share ? kListBytes : 0)) / row_bytes));
  const std::int64_t launch_rows = ceil_div(scoring.rows(), ceil_div(scoring.rows(), most_rows));
  const SelectionPlan selection =
      plan_selection(launch_rows, scoring.columns(), problem.picks.shape[2], pitch, facts);
  // Halves save bandwidth, and cost a row one more trip to memory. Short rows would read both.
  if (has_special_forms(variant, facts) && !selection.alone && scoring.columns() > kShortColumns) {
    variant.form = ScoringForm::kHalves;
  }
  return {variant, selection};
}

}  // namespace sparsetile::indexer
