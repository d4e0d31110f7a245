#pragma once

#include <vector>

#include "attention/plan.h"
#include "gpu/kernel_list.h"
#include "kv_cache/visibility.h"
#include "mask/cuda.h"

namespace sparsetile::test::kv {

/// Attention's own tests have the variants without the cache's mask. The tests of a caller's
/// functions compile theirs as they run.
inline std::vector<gpu::KernelSpec> kernels(int architecture) {
  namespace family = sparsetile::attn;
  const sparsetile::kv::Visibility visibility(
      sparsetile::kv::Memory({.layers = 1, .kv_heads = 1, .head_dim = 1, .limits = {1}}));
  std::vector specs = rope::tuned_kernels();
  for (const gpu::KernelSpec& spec : sparsetile::kv::tuned_kernels()) specs.push_back(spec);
  const auto add = [&](DType dtype, int head_dim, bool aligned, bool e4m3, bool rotated) {
    specs.push_back(family::attend_kernel({dtype, head_dim, head_dim, aligned, aligned,
                                           family::Scaling::kPositive, e4m3, rotated, architecture},
                                          mask::cuda_source(&visibility.mask(), nullptr)));
  };
  add(DType::kBFloat16, 128, true, false, false);
  add(DType::kBFloat16, 128, false, false, false);
  add(DType::kBFloat16, 128, true, false, true);
  add(DType::kFloat16, 64, true, true, false);
  return specs;
}

}  // namespace sparsetile::test::kv
