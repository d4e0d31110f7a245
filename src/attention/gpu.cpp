#include "attention/gpu.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"
#include "mask/cuda.h"

namespace sparsetile::attn {
namespace {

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

/// `mapped` says that TensorLoader reads it, in boxes of `rows` and `heads`.
Source source_of(const Tensor& tensor, bool mapped, int rows, int heads = 1) {
  Source source{.map = {},
                .spacing = {},
                .view = gpu::make_view<4>(tensor),
                .box_rows = static_cast<i32>(std::min<std::int64_t>(tensor.shape[1], rows)),
                .columns = static_cast<i32>(tensor.shape[3]),
                .unit = unit_of(tensor)};
  if (const auto sliding = mapped ? sliding_rows(tensor, rows) : std::nullopt) {
    const Dims box{1, 1, rows, heads, device::kSlabRowBytes / size_of(tensor.dtype)};
    source.map = gpu::make_tensor_map(sliding->view, box, gpu::Swizzle::k128Bytes);
    source.spacing = sliding->spacing;
  }
  return source;
}

PageTable pages_of(const Problem& problem) {
  // Without keys, no entry of the table is read, and it may have no memory.
  if (!problem.paged() || problem.keys() == 0) return {};
  return {.entries = gpu::make_view<2>(problem.block_table),
          .size = device::Divisor::of(static_cast<u32>(problem.page_size())),
          .count = static_cast<i32>(problem.pages()),
          .k_scale = gpu::make_view<1>(problem.k_scale),
          .v_scale = gpu::make_view<1>(problem.v_scale)};
}

HeadStart head_start_of(const Problem& problem, const Plan& plan) {
  if (plan.head_start_keys == 0) return {};
  return {.kv_lengths = gpu::make_view<1>(problem.batch.kv_lengths),
          .kv_heads = device::Divisor::of(static_cast<u32>(problem.kv_heads())),
          .sequences = device::Divisor::of(static_cast<u32>(plan.head_start_sequences)),
          .keys = plan.head_start_keys};
}

Results results_of(const Problem& problem) {
  const device::View<4> out = gpu::make_view<4>(problem.out);
  const auto is_near = [&](int axis, std::int64_t count) {
    const i64 stride = out.strides[axis];
    return stride >= 0 && stride <= (1 << 30) / std::min<std::int64_t>(count, kMostTileRows);
  };
  return {.out = out,
          .lse = gpu::make_view<3>(problem.lse),
          .sink = gpu::make_view<1>(problem.sink),
          .columns = static_cast<i32>(problem.value_dim()),
          .aligned = unit_of(problem.out) == device::kPieceBytes && is_near(1, problem.queries()) &&
                     is_near(2, problem.group_heads()),
          .has_words = unit_of(problem.out) != 0};
}

Rotation rotation_of(const Problem& problem) {
  if (!problem.rotation) return {};
  const KeyRotation& rotation = *problem.rotation;
  return {.frequencies = gpu::make_view<2>(rotation.frequencies),
          .places = gpu::make_view<2>(rotation.places),
          .positions = gpu::make_view<1>(rotation.positions),
          .pairs = static_cast<i32>(rotation.frequencies.shape[1]),
          .factor = rotation.factor,
          .interleaved = rotation.interleaved};
}

Tiling tiling_of(const Problem& problem, const Plan& plan) {
  const int group_heads = static_cast<int>(problem.group_heads());
  return {.batch = mask::device_batch(problem.batch),
          .kv_heads = device::Divisor::of(static_cast<u32>(problem.kv_heads())),
          .step_shift = std::countr_zero(static_cast<u32>(plan.tiles.keys)),
          .single = Cut::of(plan.single, group_heads),
          .packed = Cut::of(plan.packed, group_heads),
          .prefers_packed = problem.mask != nullptr && plan.packed.heads >= kHeadsForShortMasks};
}

ScheduleParams schedule_params(const Problem& problem, const Plan& plan, const Context& context) {
  const std::int64_t streams = problem.q.shape[0] * problem.kv_heads();
  Partials partials = plan.partials;
  partials.joins = scratch<Job>(context, plan.joins_at);
  partials.softmax = scratch<PartialSoftmax>(context, plan.partial_softmax_at);
  partials.sums = scratch<float>(context, plan.partial_sums_at);
  return {.tiling = tiling_of(problem, plan),
          .section_streams = static_cast<u32>(streams / plan.schedule.blocks),
          .longer_sections = static_cast<u32>(streams % plan.schedule.blocks),
          .visibility = visibility_of(problem),
          .work = {.tickets = scratch<u32>(context, 0),
                   .sections = scratch<Work::Section>(context, plan.sections_at),
                   .jobs = scratch<Job>(context, plan.jobs_at),
                   .tiles = scratch<device::Words4>(context, plan.tiles_at),
                   .plane_tiles = plan.plane_tiles,
                   .section_count = static_cast<i32>(plan.schedule.blocks),
                   .capacity = plan.capacity,
                   .parts = device::Divisor::of(plan.parts)},
          .partials = partials,
          .blocks = std::max(static_cast<i32>(plan.attend.blocks) / plan.parts, 1),
          .passing_steps = plan.passing_steps,
          .head_start_sequences = plan.head_start_sequences,
          .runs = plan.runs_at == 0 ? nullptr : scratch<i32>(context, plan.runs_at)};
}

AttentionParams attention_params(const Problem& problem, const Plan& plan,
                                 const ScheduleParams& schedule) {
  const Variant& variant = plan.variant;
  const Packing& packed = plan.packed;
  return {
      .q = source_of(problem.q, variant.aligned_queries, plan.tiles.rows),
      .k = source_of(problem.k, variant.aligned_keys, plan.box_keys),
      .v = source_of(problem.v, variant.aligned_keys, plan.box_keys),
      .packed_q = source_of(problem.q, variant.aligned_queries, packed.queries, packed.heads).map,
      .box_keys = plan.box_keys,
      .pages = pages_of(problem),
      .head_start = head_start_of(problem, plan),
      .rotation = rotation_of(problem),
      .results = results_of(problem),
      .visibility = schedule.visibility,
      .work = schedule.work,
      .partials = schedule.partials,
      .scale = problem.scale,
      .softcap = problem.softcap,
      .tables = {mask::captures(problem.mask), mask::captures(problem.score)},
      .one_round = plan.one_round,
      .streams = schedule.section_streams,
      .passing_steps = schedule.passing_steps,
      .tiling = schedule.tiling};
}

void launch_kernels(const Problem& problem, const Plan& plan, const Context& context) {
  const int device = problem.q.device.index;
  const gpu::Kernel& attend =
      gpu::load_kernel(kept_attend_kernel(plan.variant, problem.mask, problem.score), device);
  const gpu::Kernel* join =
      plan.join.blocks == 0 ? nullptr : &gpu::load_kernel(join_kernel(), device);

  const ScheduleParams schedule = plan.one_round.jobs != 0 ? schedule_params(problem, plan, context)
                                                           : queue_schedule(problem, plan, context);
  const AttentionParams params = attention_params(problem, plan, schedule);
  gpu::launch(attend, plan.attend, &params, context.stream);
  if (join == nullptr) return;
  const JoinParams join_params{params.results, params.work, params.partials, params.one_round};
  gpu::launch(*join, plan.join, &join_params, context.stream);
}

}  // namespace

ScheduleParams queue_schedule(const Problem& problem, const Plan& plan, const Context& context) {
  const ScheduleParams params = schedule_params(problem, plan, context);
  gpu::launch(gpu::load_kernel(schedule_kernel(), problem.q.device.index), plan.schedule, &params,
              context.stream);
  return params;
}

void GpuCall::run(const Context& context) const {
  const gpu::DeviceScope scope(problem_.q.device.index);
  if (padded_.bytes() == 0) return launch_kernels(problem_, plan_, context);
  // The plan's scratch does not depend on where the inputs lie.
  Problem moved = problem_;
  padded_.place(moved, scratch<void>(context, plan_.workspace_bytes), context.stream);
  launch_kernels(moved, make_plan(moved, facts_), context);
}

}  // namespace sparsetile::attn
