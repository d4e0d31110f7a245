#include <fmt/format.h>

#include <map>
#include <mutex>

#include "gpu/kernel_list.h"
#include "indexer/plan.h"

namespace sparsetile::indexer {
namespace {

constexpr int kSelectResidentBlocks = 2;

gpu::KernelSpec make_scoring_kernel(const Variant& variant) {
  const char* type = variant.dtype == DType::kFloat8E4M3 ? "kFloat8E4M3"
                     : variant.dtype == DType::kBFloat16 ? "kBFloat16"
                                                         : "kFloat16";
  return {"index_scores", "indexer/kernels/score.cuh",
          fmt::format("indexer::score_keys<indexer::ScoreShape<device::Scalar::{}, {}, {}>>", type,
                      variant.slabs, variant.heads),
          "indexer::ScoreParams", scoring_threads(variant.slabs)};
}

gpu::KernelSpec make_selection_kernel(bool packed) {
  return {"top_k",
          "indexer/kernels/select.cuh",
          fmt::format("indexer::select_top<{}>", packed),
          "indexer::SelectParams",
          kSelectThreads,
          kSelectResidentBlocks};
}

}  // namespace

const gpu::KernelSpec& scoring_kernel(const Variant& variant) {
  static std::mutex mutex;
  static std::map<Variant, gpu::KernelSpec> specs;
  const std::lock_guard lock(mutex);
  const auto found = specs.find(variant);
  if (found != specs.end()) return found->second;
  return specs.emplace(variant, make_scoring_kernel(variant)).first->second;
}

const gpu::KernelSpec& filling_kernel() {
  static const gpu::KernelSpec spec{"index_scores_fill", "indexer/kernels/fill.cuh",
                                    "indexer::fill_outside", "indexer::FillParams", kFillThreads};
  return spec;
}

const gpu::KernelSpec& selection_kernel(bool packed) {
  static const gpu::KernelSpec specs[] = {make_selection_kernel(false),
                                          make_selection_kernel(true)};
  return specs[packed ? 1 : 0];
}

std::vector<gpu::KernelSpec> tuned_kernels(int /*architecture*/) {
  return {scoring_kernel({DType::kFloat8E4M3, 1, 32}), scoring_kernel({DType::kFloat8E4M3, 1, 64}),
          scoring_kernel({DType::kBFloat16, 2, 64}), filling_kernel(), selection_kernel(true)};
}

}  // namespace sparsetile::indexer
