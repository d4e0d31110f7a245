#include "moe/launches.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/tensor.h"
#include "gpu/kernel_list.h"
#include "gpu/view.h"

namespace sparsetile::moe {
namespace {

gpu::KernelSpec send_spec() {
  return {"moe_send", "moe/kernels/send.cuh", "moe::send", "moe::SendParams", kStepThreads};
}

gpu::KernelSpec receive_spec() {
  return {"moe_receive", "moe/kernels/receive.cuh", "moe::receive", "moe::ReceiveParams",
          kStepThreads};
}

gpu::KernelSpec turn_spec() {
  return {"moe_turn_scales", "moe/kernels/scales.cuh", "moe::turn_scales", "moe::TurnParams",
          kStepThreads};
}

/// A group mostly has few multiprocessors, where sums leave faster from registers.
ReducePath sum_path(int architecture, bool aligned) {
  const ReducePath path = reduce_path(architecture, aligned);
  return path == ReducePath::kStaged ? ReducePath::kStagedLoads : path;
}

gpu::KernelSpec sum_spec(DType dtype, ReducePath path) {
  return {"moe_sum", "moe/kernels/sum.cuh",
          fmt::format("moe::sum<device::Half::{}, moe::ReducePath({})>",
                      dtype == DType::kBFloat16 ? "kBFloat16" : "kFloat16", static_cast<int>(path)),
          "moe::SumParams", kStepThreads};
}

RowSpan span_of(const Tensor& matrix) {
  return {static_cast<u8*>(matrix.data), matrix.shape[0],
          matrix.shape[0] > 1 ? matrix.strides[0] * size_of(matrix.dtype) : 0,
          matrix.shape[1] > 1 ? matrix.strides[1] : 1};
}

/// Whether each row starts on a 16-byte boundary, and has no gaps.
bool starts_aligned(const RowSpan& rows) {
  const auto offsets =
      reinterpret_cast<std::uintptr_t>(rows.start) | static_cast<std::uintptr_t>(rows.row_bytes);
  return rows.count == 0 || (offsets % 16 == 0 && rows.step == 1);
}

}  // namespace

std::vector<gpu::KernelSpec> group_kernels(DType dtype, int architecture) {
  return {send_spec(), receive_spec(), turn_spec(), sum_spec(dtype, sum_path(architecture, true)),
          sum_spec(dtype, ReducePath::kElements)};
}

void load_group_kernels(const GroupOptions& options) {
  const int device = options.device.index;
  for (const gpu::KernelSpec& spec :
       group_kernels(options.dtype, gpu::device_facts(device).architecture)) {
    gpu::load_kernel(spec, device);
  }
}

StepKernels::StepKernels(const GroupOptions& options, const GroupShape& shape) {
  const int device = options.device.index;
  const auto sum = [&](bool aligned) {
    const ReducePath path = sum_path(gpu::device_facts(device).architecture, aligned);
    return StepKernel{&gpu::load_kernel(sum_spec(options.dtype, path), device),
                      int{sizeof(StepScratch)} + sum_warps(path) * reduce_warp_bytes(path)};
  };
  send = {&gpu::load_kernel(send_spec(), device),
          4 * std::max(route_warps(shape.experts) * shape.experts, shape.nodes)};
  receive = {&gpu::load_kernel(receive_spec(), device),
             int{sizeof(ReceiveScratch)} +
                 4 * std::max((shape.ranks + 1) * shape.local_experts, shape.experts)};
  turn = &gpu::load_kernel(turn_spec(), device);
  sum_vectors = sum(true);
  sum_elements = sum(false);
}

const StepKernel& StepKernels::sum_for(const SumParams& params) const {
  const bool aligned = params.format.number_bytes % 16 == 0 && starts_aligned(params.terms) &&
                       starts_aligned(params.out);
  return aligned ? sum_vectors : sum_elements;
}

SendParams send_params(const Group& group, const GroupShape& shape, const DispatchCall& call) {
  SendParams params{};
  params.shape = shape;
  params.cargo = call.cargo;
  params.format = group.wire_row(call.cargo);
  params.refusal = call.refusal;
  params.tokens = static_cast<int>(call.token_count());
  if (call.refusal) return params;
  const Tokens& tokens = call.tokens;
  params.ids = gpu::make_view<2>(tokens.expert_ids);
  params.weights = gpu::make_view<2>(tokens.weights);
  if (call.cargo == Cargo::kNothing) return params;
  params.x = gpu::make_view<2>(tokens.x);
  params.scales = gpu::make_view<2>(tokens.scales);
  params.tags = gpu::make_view<2>(tokens.tags);
  params.aligned =
      starts_aligned(span_of(tokens.x)) && shape.hidden * size_of(tokens.x.dtype) % 16 == 0;
  return params;
}

ReceiveParams receive_params(const Group& group, const GroupShape& shape,
                             const DispatchCall& call) {
  ReceiveParams params{};
  params.shape = shape;
  params.cargo = call.cargo;
  params.format = group.wire_row(call.cargo);
  params.refused = static_cast<bool>(call.refusal);
  params.checks_overflow = group.can_overflow();
  params.shelves = group.shelves();
  const Dispatched& got = call.got;
  params.routes = static_cast<i32*>(got.routes.data);
  if (call.refusal || call.cargo == Cargo::kNothing) return params;
  const RowSpan rows = span_of(got.rows);
  params.rows = rows.start;
  params.row_bytes = rows.row_bytes;
  params.vector_bytes = starts_aligned(rows) ? params.format.number_bytes / 16 * 16 : 0;
  params.tags = gpu::make_view<2>(got.tags);
  params.starts = gpu::make_view<1>(got.expert_starts);
  params.ends = gpu::make_view<1>(got.expert_ends);
  if (got.scales) {
    const Tensor scales = got.scales->rank() == 3 ? *got.scales : with_unit_axis(*got.scales, 0);
    params.scales = {gpu::make_view<3>(scales), static_cast<u32>(scales.shape[1])};
  }
  return params;
}

std::optional<TurnParams> divert_scales(ReceiveParams& receive) {
  const GroupShape& shape = receive.shape;
  const i64 column_stride = receive.scales.view.strides[2];
  if (shape.scale_row_words == 0 || column_stride == 0 || column_stride == 1) return std::nullopt;
  u32* room = reinterpret_cast<u32*>(receive.routes) + RouteLayout{shape}.scales_at();
  room += -(reinterpret_cast<std::uintptr_t>(room) / sizeof(u32)) % RouteLayout::kSectorWords;
  const ScaleView arrived{{room, {0, shape.scale_row_words, 1}, {}}, UINT32_MAX};
  return TurnParams{.arrived = room,
                    .row_words = shape.scale_row_words,
                    .count = receive.format.scales,
                    .scales = std::exchange(receive.scales, arrived),
                    .starts = receive.starts,
                    .ends = receive.ends,
                    .experts = shape.local_experts,
                    .capacity = static_cast<u32>(shape.capacity)};
}

SumParams sum_params(const Group& group, const WindowMap& map, const CombineCall& call, int round,
                     Level level) {
  const GroupShape& shape = map.shape;
  SumParams params{};
  params.shape = shape;
  params.round = round;
  params.level = level;
  params.is_last = level == (shape.nodes > 1 ? Level::kToken : Level::kNode);
  params.refusal = call.refusal;
  params.routes = call.routes;
  params.format = group.sum_row();
  const i64 stride = params.format.stride();
  if (level == Level::kNode) {
    params.terms = {map.window + map.layout.rank_sums,
                    map.layout.sum_ring_bytes / stride * shape.lanes * shape.members, stride};
  } else if (level == Level::kToken) {
    params.terms = {map.window + map.layout.node_sums, map.layout.sums_bytes / stride * shape.nodes,
                    stride};
  }
  if (call.refusal) return params;
  params.expert_rows = call.expert_rows.shape[0];
  params.tokens = call.out.shape[0];
  if (level == Level::kRank) params.terms = span_of(call.expert_rows);
  const int tokens = shape.tokens_in(round, static_cast<int>(params.tokens));
  if (params.is_last && tokens > 0) {
    params.out = span_of(call.out);
    params.out.start += i64{round} * shape.round_tokens * params.out.row_bytes;
    params.out.count = tokens;
  }
  return params;
}

}  // namespace sparsetile::moe
