#pragma once

#include <vector>

#include "gpu/launch.h"

namespace sparsetile {

// Each family lists the variants that its tuned shapes use, for `precompile` and the spill check.
// Those whose variants differ among cards take one of gpu::kArchitectures.
namespace mla {
std::vector<gpu::KernelSpec> tuned_kernels(int architecture);
}
namespace attn {
std::vector<gpu::KernelSpec> tuned_kernels(int architecture);
}
namespace pages {
std::vector<gpu::KernelSpec> tuned_kernels();
}
namespace indexer {
std::vector<gpu::KernelSpec> tuned_kernels(int architecture);
}
namespace kv {
std::vector<gpu::KernelSpec> tuned_kernels();
}
namespace rope {
std::vector<gpu::KernelSpec> tuned_kernels();
}
namespace layout {
std::vector<gpu::KernelSpec> tuned_kernels();
}
namespace mask {
std::vector<gpu::KernelSpec> tuned_kernels();
}
namespace moe {
std::vector<gpu::KernelSpec> reduce_rows_kernels(int architecture);
/// Those of dispatch and combine.
std::vector<gpu::KernelSpec> group_kernels(DType dtype, int architecture);
}  // namespace moe
namespace merge {
std::vector<gpu::KernelSpec> tuned_kernels();
}

namespace gpu {
/// Those of every family, each once.
std::vector<KernelSpec> tuned_kernels(int architecture);
}  // namespace gpu

}  // namespace sparsetile
