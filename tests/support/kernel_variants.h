#pragma once

// Compiling a kernel takes seconds, on the card and on the host model alike. So GPU tests draw
// their compile keys from this list, and all else about a call is random.

#include <algorithm>
#include <array>
#include <vector>

#include "attention/kernels.h"
#include "gpu/kernel_list.h"
#include "indexer/plan.h"
#include "kv_cache/kernels.h"
#include "mla/plan.h"
#include "moe/reduce_problem.h"

namespace sparsetile::test {

/// An entry stands for every head count that shares its kernels: up to 32 heads a group, those
/// that round up to the same multiple of 8; beyond, all of them.
inline constexpr std::array<mla::Variant, 14> kMlaVariants{{
    {DType::kBFloat16, 576, 512, 8},
    {DType::kBFloat16, 576, 512, 16},
    {DType::kBFloat16, 576, 512, 24},
    {DType::kBFloat16, 576, 512, 32},
    {DType::kBFloat16, 576, 512, 64},
    {DType::kFloat16, 512, 512, 16},
    {DType::kFloat16, 512, 512, 64},
    {DType::kBFloat16, 32, 32, 8},
    {DType::kBFloat16, 32, 32, 64},
    {DType::kFloat16, 288, 256, 24},
    {DType::kFloat16, 288, 256, 64},
    {DType::kBFloat16, 416, 416, 64},
    {DType::kBFloat16, 96, 64, 16, false},
    {DType::kBFloat16, 96, 64, 64, false},
}};

/// For calls over pages. Those with plain pages mostly share the kernels above.
inline constexpr std::array<mla::Variant, 11> kPagedVariants{{
    {DType::kBFloat16, 576, 512, 16},
    {DType::kBFloat16, 576, 512, 64},
    {DType::kFloat16, 576, 512, 64},
    {DType::kBFloat16, 96, 64, 16, false},
    {DType::kBFloat16, 576, 512, 16, true, PageFormat::kFp8V32},
    {DType::kBFloat16, 576, 512, 64, true, PageFormat::kFp8V32},
    {DType::kFloat16, 576, 512, 32, true, PageFormat::kFp8V32},
    {DType::kBFloat16, 512, 512, 8, true, PageFormat::kFp8V4},
    {DType::kBFloat16, 512, 512, 64, true, PageFormat::kFp8V4},
    {DType::kBFloat16, 512, 512, 24, false, PageFormat::kFp8V4},
    {DType::kBFloat16, 512, 512, 64, true, PageFormat::kPlain, PageFormat::kFp8V4},
}};

inline constexpr std::array<indexer::Variant, 6> kIndexerVariants{{
    {DType::kFloat8E4M3, 1, 32},
    {DType::kFloat8E4M3, 1, 64},
    {DType::kFloat8E4M3, 1, 128},
    {DType::kBFloat16, 2, 64},
    {DType::kFloat16, 1, 32},
    {DType::kFloat16, 4, 64},
}};

/// Every kernel that the tests of the operations can launch on one of gpu::kArchitectures.
inline std::vector<gpu::KernelSpec> test_kernels(int architecture) {
  std::vector<gpu::KernelSpec> kernels;
  const auto add = [&](const std::vector<gpu::KernelSpec>& more) {
    kernels.insert(kernels.end(), more.begin(), more.end());
  };
  for (const mla::Variant& variant : kMlaVariants) add(mla::kernels_for(variant, architecture));
  for (const mla::Variant& variant : kPagedVariants) add(mla::kernels_for(variant, architecture));
  for (const indexer::Variant& variant : kIndexerVariants) {
    add({indexer::scoring_kernel(variant, {architecture, 1, gpu::shared_bytes_of(architecture)})});
  }
  add({indexer::selection_kernel(indexer::Selector::kAnyScores)});
  add(indexer::tuned_kernels(architecture));
  add(attn::kernels(architecture));
  add(merge::tuned_kernels());
  add(moe::group_kernels(DType::kBFloat16, architecture));
  add(moe::group_kernels(DType::kFloat16, architecture));
  add(moe::reduce_rows_kernels(architecture));
  add({moe::reduce_rows_kernel(DType::kBFloat16, moe::ReducePath::kVectors)});
  add(kv::kernels(architecture));
  add(layout::tuned_kernels());
  add(pages::tuned_kernels());
  std::ranges::sort(kernels);
  kernels.erase(std::unique(kernels.begin(), kernels.end()), kernels.end());
  return kernels;
}

}  // namespace sparsetile::test
