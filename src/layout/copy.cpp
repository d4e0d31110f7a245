#include "layout/copy.h"

#include "core/tensor.h"
#include "gpu/kernel_list.h"
#include "layout/row_plan.h"

namespace sparsetile::layout {
namespace {

const gpu::KernelSpec& copy_kernel() {
  static const gpu::KernelSpec spec{.name = "copy_rows",
                                    .header = "layout/kernels/copy.cuh",
                                    .function = "layout::copy_rows",
                                    .params = "layout::CopyParams",
                                    .threads = kRowThreads};
  return spec;
}

}  // namespace

void copy_on_gpu(const Tensor& source, const Tensor& target, void* stream) {
  if (element_count(source.shape) == 0) return;
  RowPlan plan(source.shape);
  plan.admit(source);
  plan.admit(target);
  const CopyParams params{plan.space(), plan.view(source), plan.view(target)};
  gpu::launch(gpu::load_kernel(copy_kernel(), source.device.index), plan.grid(), &params, stream);
}

std::vector<gpu::KernelSpec> tuned_kernels() { return {copy_kernel()}; }

}  // namespace sparsetile::layout
