#include <numbers>

#include "device/shared_layout.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"
#include "layout/copy.h"
#include "mla/gpu_source.h"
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
        kernels_(kernel_set(plan.variant, gpu::device_facts(problem.q.device.index))),
        q_(staged(problem.q, plan.q_at)),
        out_(staged(problem.out, plan.out_at)),
        params_(common_params()) {}

  void run() {
    // Loading comes first, so that a kernel that fails to compile leaves the results untouched.
    const gpu::Kernel& attention = load(plan_.pass.wide ? kernels_.wide : kernels_.narrow);
    const gpu::Kernel* join = nullptr;
    if (plan_.splitting) join = &load(kernels_.joins[plan_.splitting->join_shape]);
    if (plan_.q_at) layout::copy_on_gpu(problem_.q, q_, context_.stream);
    if (plan_.sharing) {
      share(*plan_.sharing);
    } else if (plan_.splitting) {
      split(*plan_.splitting);
    } else if (plan_.pass.counters_at) {
      gpu::zero_words(work(plan_.pass).counters, sizeof(WorkCounters) / 4, context_.stream);
    }
    attend(attention, plan_.pass, {});
    if (plan_.splitting) {
      launch(*join, {plan_.splitting->join_blocks, 0, true},
             JoinParams{params_.out_rows, params_.tiling, params_.spans, params_.partials,
                        params_.results, plan_.variant.value_dim,
                        plan_.variant.dtype == DType::kFloat16});
    }
    if (plan_.out_at) layout::copy_on_gpu(out_, problem_.out, context_.stream);
  }

 private:
  const gpu::Kernel& load(const gpu::KernelSpec& spec) const {
    return gpu::load_kernel(spec, problem_.q.device.index);
  }

  template <class Params>
  void launch(const gpu::Kernel& kernel, const gpu::Grid& grid, const Params& params) const {
    gpu::launch(kernel, grid, &params, context_.stream);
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

  AttentionParams common_params() const {
    AttentionParams params{};
    params.q_rows = gpu::make_view<4>(q_);
    params.out_rows = gpu::make_view<4>(out_);
    params.sequences = {gpu::make_view<1>(problem_.q_starts), gpu::make_view<1>(problem_.q_offsets),
                        problem_.q_offset, static_cast<i32>(problem_.sequences())};
    params.scale = static_cast<float>(problem_.scale * std::numbers::log2e);
    params.results = {gpu::make_view<1>(problem_.sink), gpu::make_view<3>(problem_.lse),
                      gpu::make_view<3>(problem_.max_logits),
                      problem_.lse_convention == LseConvention::kFlashMla};
    const auto add = [&](const Source& source) {
      params.picks[params.sources] = picks_of(source);
      params.keys[params.sources++] = keys_of(source);
    };
    add(problem_.source);
    if (problem_.extra) add(*problem_.extra);
    return params;
  }

  void share(const Sharing& sharing) {
    const Tiling& tiling = sharing.pass.tiling;
    const Unions unions{scratch<i32>(sharing.sizes_at), scratch<void>(sharing.rows_at),
                        scratch<u32>(sharing.masks_at), sharing.capacity, sharing.short_rows};
    launch(load(kernels_.unions), {tiling.items, sharing.union_shared_bytes},
           UnionParams{params_.picks[0], params_.sequences, tiling, unions});
    launch(load(kernels_.work_lists), {1, kScheduleSharedBytes, true},
           WorkListParams{unions.sizes, tiling, work(sharing.pass), work(plan_.pass)});
    attend(load(kernels_.wide), sharing.pass, unions);
  }

  void split(const Splitting& splitting) {
    params_.spans = {splitting.teams, device::Divisor::of(splitting.unit_cost), splitting.length,
                     scratch<i32>(splitting.starts_at), scratch<i32>(splitting.owners_at)};
    params_.partials = {scratch<float>(splitting.sums_at),
                        scratch<PartialSoftmax>(splitting.softmax_at)};
    if (!splitting.starts_at) return;
    launch(load(kernels_.spans), {1, kScheduleSharedBytes},
           SpanParams{params_.picks[0], params_.sequences, plan_.pass.tiling, params_.spans,
                      splitting.join_cost});
  }

  void attend(const gpu::Kernel& kernel, const Pass& pass, const Unions& unions) {
    const Tiling& tiling = pass.tiling;
    const auto slab_map = [&](const Tensor& tensor) {
      return gpu::make_tensor_map(
          split_heads(tensor, tiling.groups),
          {1, tiling.tile_queries, 1, tiling.tile_heads, device::kSlabColumns},
          gpu::Swizzle::k128Bytes);
    };
    if (!pass.portable) {
      params_.q = slab_map(q_);
      params_.out = slab_map(out_);
      map_pages(problem_.source, params_);
    }
    params_.tiling = tiling;
    params_.work = work(pass);
    params_.unions = unions;
    launch(kernel, pass.grid, params_);
  }

  const Problem& problem_;
  const Plan& plan_;
  const Context& context_;
  const KernelSet& kernels_;
  Tensor q_;
  Tensor out_;
  AttentionParams params_;
};

}  // namespace

void run_on_gpu(const Problem& problem, const Plan& plan, const Context& context) {
  const gpu::DeviceScope scope(problem.q.device.index);
  Launcher(problem, plan, context).run();
}

}  // namespace sparsetile::mla
