#pragma once

#include <vector>

#include "attention/case.h"
#include "attention/functions.h"
#include "attention/plan.h"
#include "mask/build.h"
#include "mask/cuda.h"

namespace sparsetile::test::attn {

/// The kernels of kKeys and kPagedKeys. Sweeps, and the tests of mask functions, compile their own
/// as they run.
inline std::vector<gpu::KernelSpec> kernels(int architecture) {
  namespace family = sparsetile::attn;
  const auto table = [](DType dtype, const Dims& shape) {
    return Tensor::contiguous(nullptr, dtype, shape);
  };
  const MaskFunction masking =
      mask_function(table(DType::kInt32, {1, 1}), table(DType::kInt64, {1}), 0);
  const ScoreFunction scoring = score_function(table(DType::kBFloat16, {1, 1}), 0);
  std::vector specs{family::schedule_kernel(), family::join_kernel(), mask::build_kernel(nullptr),
                    mask::build_kernel(&masking)};
  const auto add = [&](const Key& key, bool aligned) {
    const family::Variant variant{
        key.dtype,
        static_cast<int>(key.head_dim),
        static_cast<int>(key.value_dim),
        aligned,
        aligned,
        key.softcap ? family::Scaling::kSoftcap : family::Scaling::kPositive,
        key.storage == Storage::kE4m3Pages,
        key.rotated,
        architecture};
    specs.push_back(family::attend_kernel(
        variant, key.mask_function
                     ? mask::cuda_source(&masking, key.score_function ? &scoring : nullptr)
                     : ""));
  };
  for (const Key& key : kKeys) add(key, key.aligned);
  for (const Key& key : kPagedKeys) {
    add(key, key.aligned);
    add(key, false);  // For pages that the copy engine does not take.
  }
  return specs;
}

}  // namespace sparsetile::test::attn
