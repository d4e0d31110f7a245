#include <array>

#include "core/errors.h"
#include "gpu/kernel_list.h"
#include "layout/row_plan.h"
#include "merge/kernels/params.h"
#include "merge/problem.h"

namespace sparsetile::merge {
namespace {

constexpr std::string_view kOperation = "merge_states";

gpu::KernelSpec make_spec(std::string_view type, int capacity) {
  return {.name = "merge_states",
          .header = "merge/kernels/merge.cuh",
          .function = fmt::format("merge::merge_rows<device::Half::{}, {}>", type, capacity),
          .params = fmt::format("merge::Params<{}>", capacity),
          .threads = layout::kRowThreads,
          .resident_blocks = 4};
}

template <int kCapacity>
const gpu::KernelSpec& spec_for(DType dtype) {
  static const std::array specs{make_spec("kBFloat16", kCapacity),
                                make_spec("kFloat16", kCapacity)};
  return specs[dtype == DType::kBFloat16 ? 0 : 1];
}

template <int kCapacity>
void launch(const Problem& problem, void* stream) {
  const Tensor& out = problem.merged.out;
  layout::RowPlan plan(out.shape);
  const auto admit = [&](const AttentionState& state) {
    plan.admit(state.out);
    plan.admit(state.lse);
  };
  const auto view = [&](const AttentionState& state) {
    return StateView{plan.view(state.out), plan.view(state.lse)};
  };
  admit(problem.merged);
  for (const AttentionState& part : problem.parts) admit(part);

  Params<kCapacity> params{};
  params.space = plan.space();
  params.merged = view(problem.merged);
  for (const AttentionState& part : problem.parts) params.parts[params.part_count++] = view(part);

  const gpu::DeviceScope scope(out.device.index);
  const gpu::Kernel& kernel = gpu::load_kernel(spec_for<kCapacity>(out.dtype), out.device.index);
  gpu::launch(kernel, plan.grid(), &params, stream);
}

}  // namespace

void run_on_gpu(const Problem& problem, const Context& context) {
  if (problem.merged.out.dtype == DType::kFloat32) {
    fail<Unsupported>(kOperation, "out is float32, expected bfloat16 or float16 on the GPU");
  }
  if (problem.parts.size() > kMaxGpuParts) {
    fail<Unsupported>(kOperation, "there are {} parts, expected at most {} on the GPU",
                      problem.parts.size(), kMaxGpuParts);
  }
  if (problem.parts.size() <= kFewParts) {
    launch<kFewParts>(problem, context.stream);
  } else {
    launch<kMaxGpuParts>(problem, context.stream);
  }
}

std::vector<gpu::KernelSpec> tuned_kernels() {
  return {spec_for<kFewParts>(DType::kBFloat16), spec_for<kFewParts>(DType::kFloat16),
          spec_for<kMaxGpuParts>(DType::kBFloat16), spec_for<kMaxGpuParts>(DType::kFloat16)};
}

}  // namespace sparsetile::merge
