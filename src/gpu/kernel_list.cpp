#include "gpu/kernel_list.h"

#include <set>

namespace sparsetile::gpu {

std::vector<KernelSpec> tuned_kernels() {
  std::set<KernelSpec> distinct;
  for (const auto& family : {mla::tuned_kernels(), attn::tuned_kernels(), indexer::tuned_kernels(),
                             layout::tuned_kernels(), mask::tuned_kernels(), merge::tuned_kernels(),
                             pages::tuned_kernels()}) {
    distinct.insert(family.begin(), family.end());
  }
  return {distinct.begin(), distinct.end()};
}

}  // namespace sparsetile::gpu
