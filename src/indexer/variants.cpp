#include <fmt/format.h>

#include <utility>

#include "gpu/kernel_list.h"
#include "gpu/memo.h"
#include "indexer/plan.h"

namespace sparsetile::indexer {
namespace {

gpu::KernelSpec make_scoring_kernel(const Variant& variant, const gpu::DeviceFacts& facts) {
  const char* type = variant.dtype == DType::kFloat8E4M3 ? "kFloat8E4M3"
                     : variant.dtype == DType::kBFloat16 ? "kBFloat16"
                                                         : "kFloat16";
  const std::string shape =
      fmt::format("device::Scalar::{}, {}, {}", type, variant.slabs, variant.heads);
  if (facts.is_hopper()) {
    const char* form = variant.form == ScoringForm::kHalves   ? "kHalves"
                       : variant.form == ScoringForm::kNarrow ? "kNarrow"
                                                              : "kGeneral";
    return {
        "index_scores", "indexer/kernels/score_hopper.cuh",
        fmt::format("indexer::score_on_hopper<indexer::HopperShape<{}, indexer::ScoringForm::{}>>",
                    shape, form),
        "indexer::ScoreParams", scoring_threads(variant.slabs)};
  }
  return {"index_scores_portable", "indexer/kernels/score_portable.cuh",
          fmt::format("indexer::score_portably<indexer::PortableShape<{}, {}>>", shape,
                      ring_bytes(facts)),
          "indexer::ScoreParams", kPortableWarps * 32};
}

gpu::KernelSpec make_selection_kernel(const char* form, bool alone) {
  return {"top_k",
          "indexer/kernels/select.cuh",
          fmt::format("indexer::select_top<indexer::RowForm::{}, {}>", form, alone),
          "indexer::SelectParams",
          kSelectThreads,
          alone ? 1 : 2};
}

}  // namespace

const gpu::KernelSpec& scoring_kernel(const Variant& variant, const gpu::DeviceFacts& facts) {
  static gpu::Memo<std::pair<Variant, int>, gpu::KernelSpec> specs;
  return specs.get(std::pair{variant, ring_bytes(facts)},
                   [&] { return make_scoring_kernel(variant, facts); });
}

const gpu::KernelSpec& filling_kernel() {
  static const gpu::KernelSpec spec{"index_scores_fill", "indexer/kernels/fill.cuh",
                                    "indexer::fill_outside", "indexer::FillParams", kFillThreads};
  return spec;
}

const gpu::KernelSpec& selection_kernel(Selector selector) {
  static const gpu::KernelSpec specs[] = {
      make_selection_kernel("kAny", false), make_selection_kernel("kPacked", false),
      make_selection_kernel("kPacked", true), make_selection_kernel("kHalves", false)};
  return specs[static_cast<int>(selector)];
}

std::vector<gpu::KernelSpec> tuned_kernels(int architecture) {
  const gpu::DeviceFacts facts{architecture, 1, gpu::shared_bytes_of(architecture)};
  std::vector<gpu::KernelSpec> kernels{scoring_kernel({DType::kFloat8E4M3, 1, 64}, facts),
                                       scoring_kernel({DType::kFloat8E4M3, 1, 32}, facts),
                                       scoring_kernel({DType::kBFloat16, 2, 64}, facts),
                                       filling_kernel(),
                                       selection_kernel(Selector::kPacked),
                                       selection_kernel(Selector::kPackedAlone)};
  if (facts.is_hopper()) {
    kernels.push_back(scoring_kernel({DType::kFloat8E4M3, 1, 64, ScoringForm::kHalves}, facts));
    kernels.push_back(scoring_kernel({DType::kFloat8E4M3, 1, 64, ScoringForm::kNarrow}, facts));
    kernels.push_back(selection_kernel(Selector::kHalves));
  }
  return kernels;
}

}  // namespace sparsetile::indexer
