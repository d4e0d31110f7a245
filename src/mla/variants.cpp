#include <fmt/format.h>

#include <map>
#include <mutex>

#include "gpu/kernel_list.h"
#include "mla/plan.h"

namespace sparsetile::mla {
namespace {

KernelSet make_kernel_set(const Variant& variant) {
  const std::string shape =
      fmt::format("mla::Shape<device::Half::{}, {}, {}, {}>",
                  variant.dtype == DType::kBFloat16 ? "kBFloat16" : "kFloat16", variant.head_dim,
                  variant.value_dim, variant.aligned_keys);
  const int heads = narrow_heads(variant.group_heads);
  const gpu::KernelSpec wide{"sparse_mla_wide", "mla/kernels/wide.cuh",
                             fmt::format("mla::attend_wide<{}>", shape), "mla::AttentionParams",
                             kAttentionThreads};
  const gpu::KernelSpec narrow{"sparse_mla_narrow", "mla/kernels/narrow.cuh",
                               fmt::format("mla::attend_narrow<{}, {}>", shape, heads),
                               "mla::AttentionParams", kAttentionThreads};
  return {.alone = heads == 0 ? wide : narrow,
          .wide = wide,
          .unions = {"sparse_mla_unions", "mla/kernels/unions.cuh", "mla::build_unions",
                     "mla::UnionParams", kUnionThreads, kUnionResidentBlocks},
          .work_lists = {"sparse_mla_work_lists", "mla/kernels/work_lists.cuh", "mla::list_work",
                         "mla::WorkListParams", kWorkListThreads}};
}

}  // namespace

const KernelSet& kernel_set(const Variant& variant) {
  static std::mutex mutex;
  static std::map<Variant, KernelSet> sets;
  const std::lock_guard lock(mutex);
  const auto found = sets.find(variant);
  if (found != sets.end()) return found->second;
  return sets.emplace(variant, make_kernel_set(variant)).first->second;
}

std::vector<gpu::KernelSpec> kernels_for(const Variant& variant) {
  const KernelSet& set = kernel_set(variant);
  if (narrow_heads(variant.group_heads) == 0) return {set.alone};
  return {set.alone, set.wide, set.unions, set.work_lists};
}

std::vector<gpu::KernelSpec> tuned_kernels() {
  std::vector<gpu::KernelSpec> specs;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int head_dim : {576, 512}) {
      for (const int heads : {8, 16, 24, 32}) {
        const auto more = kernels_for({dtype, head_dim, kMaxGpuValueDim, heads});
        specs.insert(specs.end(), more.begin(), more.end());
      }
    }
  }
  return specs;
}

}  // namespace sparsetile::mla
