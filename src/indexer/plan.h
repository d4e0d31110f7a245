#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "gpu/launch.h"
#include "indexer/kernels/params.h"
#include "indexer/problem.h"

namespace sparsetile::indexer {

inline constexpr int kMaxGpuKeyBytes = kMaxKeySlabs * device::kSlabRowBytes;

/// All that decides which scoring kernel a call compiles.
struct Variant {
  DType dtype = DType::kFloat8E4M3;
  /// A key's bytes, padded to 1, 2 or 4 times 128.
  int slabs = 1;
  /// Padded to 32, 64 or 128.
  int heads = 64;
  ScoringForm form = ScoringForm::kGeneral;

  friend auto operator<=>(const Variant&, const Variant&) = default;
};

/// The most rows of one scoring launch.
int scoring_rows(const gpu::DeviceFacts& facts);

/// The bytes of the portable kernel's stages; 0 on Hopper.
int ring_bytes(const gpu::DeviceFacts& facts);

gpu::Grid scoring_grid(const Variant& variant, std::int64_t rows, std::int64_t columns,
                       const gpu::DeviceFacts& facts);

/// The keys as `[1, 1, pages, page_size, D]`.
Tensor key_tensor(const Scoring& scoring);

/// The keys of one tensor copy; 0 where the copy engine cannot fetch them.
int key_box_rows(const Scoring& scoring, const gpu::DeviceFacts& facts);

/// How picks are selected, and for `select_tokens` where its scores lie. Members that end in `_at`
/// are workspace offsets.
struct SelectionPlan {
  /// The most rows of one launch.
  int launch_rows = 0;
  /// The most blocks of one launch, and of one row.
  int blocks = 0;
  int parts = 1;
  /// Whether each block has a multiprocessor to itself.
  bool alone = false;
  int capacity = 0;
  int samples = 0;
  int shared_bytes = 0;
  /// Between two rows of scratch scores, which come first in the workspace.
  std::int64_t pitch = 0;
  std::size_t meetings_at = 0;
  std::size_t lists_at = 0;
  std::size_t workspace_bytes = 0;
};

/// An operation leaves the part that it lacks as it is.
struct GpuPlan {
  Variant variant{};
  SelectionPlan selection{};
};

// Each throws Unsupported for a call past the GPU's limits.
GpuPlan make_plan(const ScoresProblem& problem, const gpu::DeviceFacts& facts);
GpuPlan make_plan(const TopKProblem& problem, const gpu::DeviceFacts& facts);
GpuPlan make_plan(const SelectProblem& problem, const gpu::DeviceFacts& facts);

const gpu::KernelSpec& scoring_kernel(const Variant& variant, const gpu::DeviceFacts& facts);
const gpu::KernelSpec& filling_kernel();

enum class Selector : std::uint8_t {
  kAnyScores,
  /// Contiguous float32 scores.
  kPacked,
  /// The same, where each block has a multiprocessor to itself.
  kPackedAlone,
  /// The scratch of ScoringForm::kHalves.
  kHalves,
};
const gpu::KernelSpec& selection_kernel(Selector selector);

}  // namespace sparsetile::indexer
