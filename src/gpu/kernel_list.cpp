#include "gpu/kernel_list.h"

#include <set>

namespace sparsetile::gpu {

std::vector<KernelSpec> tuned_kernels(int architecture) {
  std::set<KernelSpec> distinct;
  const auto add = [&](const std::vector<KernelSpec>& family) {
    distinct.insert(family.begin(), family.end());
  };
  add(attn::tuned_kernels(architecture));
  add(indexer::tuned_kernels(architecture));
  add(kv::tuned_kernels());
  add(layout::tuned_kernels());
  add(mask::tuned_kernels());
  add(merge::tuned_kernels());
  add(mla::tuned_kernels(architecture));
  add(moe::group_kernels(DType::kBFloat16, architecture));
  add(moe::reduce_rows_kernels(architecture));
  add(pages::tuned_kernels());
  add(rope::tuned_kernels());
  return {distinct.begin(), distinct.end()};
}

}  // namespace sparsetile::gpu
