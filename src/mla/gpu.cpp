#include <numbers>

#include "device/shared_layout.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"
#include "layout/copy.h"
#include "mla/plan.h"

namespace sparsetile::mla {
namespace {

/// Queues one planned call.
class Launcher {
 public:
  Launcher(const Problem& problem, const Plan& plan, const Context& context)
      : problem_(problem),
        plan_(plan),
        context_(context),
        kernels_(kernel_set(plan.variant)),
        q_(staged(problem.q, plan.q_at)),
        out_(staged(problem.out, plan.out_at)) {}

  void run() const {
    // Loading comes first, so that a kernel that fails to compile leaves the results untouched.
    const gpu::Kernel& alone = load(kernels_.alone);
    if (plan_.q_at) layout::copy_on_gpu(problem_.q, q_, context_.stream);
    if (plan_.sharing) {
      share(*plan_.sharing);
    } else if (plan_.alone.counters_at) {
      gpu::zero_words(work(plan_.alone).counters, sizeof(WorkCounters) / 4, context_.stream);
    }
    attend(alone, plan_.alone, {});
    if (plan_.out_at) layout::copy_on_gpu(out_, problem_.out, context_.stream);
  }

 private:
  const gpu::Kernel& load(const gpu::KernelSpec& spec) const {
    return gpu::load_kernel(spec, problem_.q.device.index);
  }

  template <class T>
  T* scratch(std::optional<std::size_t> offset) const {
    if (!offset) return nullptr;
    return reinterpret_cast<T*>(static_cast<std::byte*>(context_.workspace) + *offset);
  }

  Tensor staged(const Tensor& tensor, std::optional<std::size_t> offset) const {
    if (!offset) return tensor;
    return Tensor::contiguous(scratch<void>(offset), tensor.dtype, tensor.shape, tensor.device);
  }

  Work work(const Pass& pass) const {
    return {scratch<WorkCounters>(pass.counters_at), scratch<i32>(pass.list_at)};
  }

  Picks picks() const {
    return {.indices = gpu::make_view<4>(problem_.source.indices),
            .lengths = gpu::make_view<2>(problem_.source.lengths),
            .q_offsets = gpu::make_view<1>(problem_.q_offsets),
            .q_offset = problem_.q_offset,
            .kv_stride = problem_.source.kv_stride,
            .count = static_cast<i32>(problem_.picks()),
            .keys = static_cast<i32>(problem_.keys()),
            .causal = problem_.source.causal};
  }

  device::TensorMap slab_map(const Tensor& tensor, const Tiling& tiling) const {
    return gpu::make_tensor_map(
        split_heads(tensor, tiling.groups),
        {1, tiling.tile_queries, 1, tiling.tile_heads, device::kSlabColumns},
        gpu::Swizzle::k128Bytes);
  }

  void share(const Sharing& sharing) const {
    const Tiling& tiling = sharing.wide.tiling;
    const Unions unions{scratch<i32>(sharing.sizes_at), scratch<i32>(sharing.rows_at),
                        scratch<u32>(sharing.masks_at), sharing.capacity};
    const UnionParams union_params{picks(), tiling, unions};
    gpu::launch(load(kernels_.unions), {tiling.items, sharing.union_shared_bytes}, &union_params,
                context_.stream);
    const WorkListParams list_params{unions.sizes, tiling, work(sharing.wide), work(plan_.alone)};
    gpu::launch(load(kernels_.work_lists), {1, kWorkListSharedBytes}, &list_params,
                context_.stream);
    attend(load(kernels_.wide), sharing.wide, unions);
  }

  void attend(const gpu::Kernel& kernel, const Pass& pass, const Unions& unions) const {
    const AttentionParams params{
        .q = slab_map(q_, pass.tiling),
        .out = slab_map(out_, pass.tiling),
        .kv = gpu::make_view<4>(*problem_.source.tensor()),
        .sink = gpu::make_view<1>(problem_.sink),
        .lse = gpu::make_view<3>(problem_.lse),
        .max_logits = gpu::make_view<3>(problem_.max_logits),
        .picks = picks(),
        .unions = unions,
        .tiling = pass.tiling,
        .work = work(pass),
        .scale = static_cast<float>(problem_.scale * std::numbers::log2e),
        .flash_mla_lse = problem_.lse_convention == LseConvention::kFlashMla};
    gpu::launch(kernel, pass.grid, &params, context_.stream);
  }

  const Problem& problem_;
  const Plan& plan_;
  const Context& context_;
  const KernelSet& kernels_;
  Tensor q_;
  Tensor out_;
};

Plan plan_for(const Problem& problem) {
  return make_plan(problem, gpu::device_facts(problem.q.device.index));
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem) {
  return plan_for(problem).workspace_bytes;
}

void run_on_gpu(const Problem& problem, const Context& context) {
  const Plan plan = plan_for(problem);
  const gpu::DeviceScope scope(problem.q.device.index);
  Launcher(problem, plan, context).run();
}

}  // namespace sparsetile::mla
