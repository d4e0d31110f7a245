#include <tuple>

#include "gpu/kernel_list.h"
#include "gpu/memo.h"
#include "mask/build.h"
#include "mask/cuda.h"
#include "mask/program.h"

namespace sparsetile::mask {
namespace {

const gpu::KernelSpec& kept_build_kernel(const MaskFunction* function) {
  static gpu::Memo<std::tuple<std::string, std::string>, gpu::KernelSpec> specs;
  const auto bounds = function != nullptr ? function->program().cuda_bounds : std::string_view();
  return specs.get(std::tuple{cuda_body(function), bounds}, [&] { return build_kernel(function); });
}

}  // namespace

gpu::KernelSpec build_kernel(const MaskFunction* function) {
  return {.name = "block_mask",
          .header = "mask/kernels/build.cuh",
          .function = function != nullptr ? "mask::build_blocks<mask::ByFunction<mask::Generated>>"
                                          : "mask::build_blocks<mask::AsGiven>",
          .params = "mask::BuildParams",
          .threads = kBuildThreads,
          .source = function != nullptr ? classifier_source(*function) : ""};
}

void build_on_gpu(const Build& build, void* stream) {
  const BuildParams params{build.blocks, build.planes, device_batch(build.batch), build.given,
                           captures(build.function)};
  const gpu::DeviceScope scope(build.device.index);
  const gpu::Kernel& kernel =
      gpu::load_kernel(kept_build_kernel(build.function), build.device.index);
  gpu::launch(kernel, {build.rows(), sizeof(BuildShared)}, &params, stream);
}

std::vector<gpu::KernelSpec> tuned_kernels() {
  const MaskFunction causal = masks::causal();
  return {build_kernel(nullptr), build_kernel(&causal)};
}

}  // namespace sparsetile::mask
