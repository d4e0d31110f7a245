#include <cstdint>

#include "attention/plan.h"
#include "core/errors.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"
#include "mask/cuda.h"

namespace sparsetile::attn {
namespace {

Plan plan_for(const Problem& problem) {
  if (problem.paged())
    fail<Unsupported>("attention", "block_table is given, expected none on the GPU");
  return make_plan(problem, gpu::device_facts(problem.q.device.index));
}

template <class T>
T* scratch(const Context& context, std::size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(context.workspace) + offset);
}

Visibility visibility_of(const Problem& problem) {
  constexpr i32 kNoWindow = 4 * mask::kMaxLength;
  mask::Blocks blocks = problem.blocks;
  if (!problem.has_blocks()) blocks.column_shift = kWholeStepShift;
  return {.blocks = blocks,
          .window = problem.window == 0 ? kNoWindow : static_cast<i32>(problem.window),
          .causal = problem.causal};
}

bool has_aligned_words(const Tensor& tensor, const device::View<4>& view) {
  const i64 pairs = tensor.shape[3] | view.strides[0] | view.strides[1] | view.strides[2];
  return pairs % 2 == 0 && view.strides[3] == 1 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % sizeof(u32) == 0;
}

Source source_of(const Tensor& tensor, int rows, bool aligned) {
  const device::View<4> view = gpu::make_view<4>(tensor);
  Source source{{}, view, static_cast<i32>(tensor.shape[3]), has_aligned_words(tensor, view)};
  if (aligned) {
    source.map = gpu::make_tensor_map(
        sliding_rows(tensor, rows), {1, 1, rows, 1, device::kSlabColumns}, gpu::Swizzle::k128Bytes);
  }
  return source;
}

ScheduleParams schedule_params(const Problem& problem, const Plan& plan, const Context& context) {
  return {.batch = mask::device_batch(problem.batch),
          .kv_heads = static_cast<i32>(problem.kv_heads()),
          .group_heads = static_cast<i32>(problem.group_heads()),
          .tile_keys = plan.tiles.keys,
          .visibility = visibility_of(problem),
          .work = {scratch<QueryTile>(context, plan.tiles_at), scratch<Work::Counters>(context, 0),
                   plan.heads, plan.parts},
          .runs = scratch<i32>(context, plan.runs_at)};
}

AttentionParams attention_params(const Problem& problem, const Plan& plan, const Work& work) {
  return {.q = source_of(problem.q, kTileQueries, plan.variant.aligned_queries),
          .k = source_of(problem.k, plan.tiles.keys, plan.variant.aligned_keys),
          .v = source_of(problem.v, plan.tiles.keys, plan.variant.aligned_keys),
          .out = gpu::make_view<4>(problem.out),
          .lse = gpu::make_view<3>(problem.lse),
          .sink = gpu::make_view<1>(problem.sink),
          .visibility = visibility_of(problem),
          .work = work,
          .group_heads = static_cast<i32>(problem.group_heads()),
          .scale = problem.scale,
          .softcap = problem.softcap,
          .aligned_out = gpu::fits_tensor_map(problem.out),
          .tables = {mask::captures(problem.mask), mask::captures(problem.score)}};
}

}  // namespace

std::size_t gpu_workspace_bytes(const Problem& problem) {
  return plan_for(problem).workspace_bytes;
}

Work queue_schedule(const Problem& problem, const Plan& plan, const Context& context) {
  const ScheduleParams params = schedule_params(problem, plan, context);
  gpu::launch(gpu::load_kernel(schedule_kernel(), problem.q.device.index), plan.schedule, &params,
              context.stream);
  return params.work;
}

void run_on_gpu(const Problem& problem, const Context& context) {
  const Plan plan = plan_for(problem);
  const int device = problem.q.device.index;
  const gpu::DeviceScope scope(device);
  const bool has_functions = problem.mask != nullptr || problem.score != nullptr;
  const std::string functions = has_functions ? mask::cuda_source(problem.mask, problem.score) : "";
  const gpu::Kernel& attend = gpu::load_kernel(attend_kernel(plan.variant, functions), device);

  const Work work = queue_schedule(problem, plan, context);
  const AttentionParams params = attention_params(problem, plan, work);
  gpu::launch(attend, plan.attend, &params, context.stream);
}

}  // namespace sparsetile::attn
