// sparse_mla and dense_mla: names the arguments, and picks the back end.

#include "core/tensor.h"
#include "core/workspace.h"
#include "gpu/memory.h"
#include "mla/call.h"
#include "mla/plan.h"

namespace sparsetile {
namespace {

mla::SourceArguments keys_named(std::string_view name, const MlaKeys& keys) {
  const Pages* pages = std::get_if<Pages>(&keys);
  return {.kv = {name, pages != nullptr ? &pages->data : &std::get<Tensor>(keys)}, .pages = pages};
}

mla::Call common_call(std::string_view operation, const Tensor& q, const mla::SourceArguments& keys,
                      const SparseMlaOptions& options) {
  return {.operation = operation,
          .options = options,
          .q = {"q", &q},
          .source = keys,
          .sink = {"sink", mla::if_given(options.sink)},
          .q_starts = {"q_starts", mla::if_given(options.q_starts)}};
}

mla::Call sparse_call(const Tensor& q, const MlaKeys& kv, const Tensor& indices,
                      const SparseMlaOptions& options) {
  mla::Call call = common_call("sparse_mla", q, keys_named("kv", kv), options);
  call.source.indices = {"indices", &indices};
  call.source.lengths = {"lengths", mla::if_given(options.lengths)};
  call.source.block_table = {"block_table", mla::if_given(options.block_table)};
  call.source.kv_stride = options.kv_stride;
  if (options.causal) call.q_offsets = {"q_offset", std::get_if<Tensor>(&options.q_offset)};
  if (const std::optional<Source>& extra = options.extra) {
    call.extra = keys_named("extra.kv", extra->kv);
    call.extra.indices = {"extra.indices", &extra->indices};
    call.extra.lengths = {"extra.lengths", mla::if_given(extra->lengths)};
    call.extra.block_table = {"extra.block_table", mla::if_given(extra->block_table)};
    call.extra.kv_stride_name = "extra.kv_stride";
    call.extra.kv_stride = extra->kv_stride;
  }
  return call;
}

SparseMlaOptions as_sparse(const DenseMlaOptions& options) {
  return {.scale = options.scale,
          .value_dim = options.value_dim,
          .sink = options.sink,
          .causal = options.causal,
          .batch_invariant = options.batch_invariant,
          .lse_convention = options.lse_convention,
          .q_starts = options.q_starts};
}

mla::Call dense_call(const Tensor& q, const Pages& pages, const Tensor& block_table,
                     const Tensor& kv_lengths, const SparseMlaOptions& options) {
  return common_call("dense_mla", q,
                     {.kv = {"pages", &pages.data},
                      .pages = &pages,
                      .block_table = {"block_table", &block_table},
                      .kv_lengths = {"kv_lengths", &kv_lengths}},
                     options);
}

bool has_rows(const mla::Problem& problem) { return element_count(problem.lse.shape) > 0; }

mla::Plan plan_for(const mla::Problem& problem) {
  return mla::make_plan(problem, gpu::device_facts(problem.q.device.index));
}

void run(const mla::Call& call, const SparseMlaResult& result, const Context& context) {
  const mla::Problem problem = describe(call, result);
  call.check().memory(call.inputs(), mla::named(result));
  if (!has_rows(problem)) return;
  const bool checking = checks_values();
  if (problem.q.device.type == DeviceType::kCpu) {
    if (checking) check_values(call, problem, context.stream);
    mla::run_on_cpu(problem);
    return;
  }
  const mla::Plan plan = plan_for(problem);
  const std::optional<Context> ready = with_workspace(call.check(), context, plan.workspace_bytes);
  if (!ready) return;
  if (checking) check_values(call, problem, context.stream);
  mla::run_on_gpu(problem, plan, *ready);
  if (checking) gpu::synchronize(problem.q.device.index, context.stream);
}

Dims out_shape(const mla::Call& call) {
  describe(call);
  return call.out_shape();
}

std::size_t workspace_bytes(const mla::Call& call, const SparseMlaResult& result) {
  const mla::Problem problem = describe(call, result);
  if (problem.q.device.type == DeviceType::kCpu || !has_rows(problem)) return 0;
  return plan_for(problem).workspace_bytes;
}

}  // namespace

void sparse_mla(const Tensor& q, const MlaKeys& kv, const Tensor& indices,
                const SparseMlaResult& result, const SparseMlaOptions& options,
                const Context& context) {
  run(sparse_call(q, kv, indices, options), result, context);
}

Dims sparse_mla_out_shape(const Tensor& q, const MlaKeys& kv, const Tensor& indices,
                          const SparseMlaOptions& options) {
  return out_shape(sparse_call(q, kv, indices, options));
}

std::size_t sparse_mla_workspace_bytes(const Tensor& q, const MlaKeys& kv, const Tensor& indices,
                                       const SparseMlaResult& result,
                                       const SparseMlaOptions& options) {
  return workspace_bytes(sparse_call(q, kv, indices, options), result);
}

void dense_mla(const Tensor& q, const Pages& pages, const Tensor& block_table,
               const Tensor& kv_lengths, const DenseMlaResult& result,
               const DenseMlaOptions& options, const Context& context) {
  run(dense_call(q, pages, block_table, kv_lengths, as_sparse(options)), result, context);
}

Dims dense_mla_out_shape(const Tensor& q, const Pages& pages, const Tensor& block_table,
                         const Tensor& kv_lengths, const DenseMlaOptions& options) {
  return out_shape(dense_call(q, pages, block_table, kv_lengths, as_sparse(options)));
}

std::size_t dense_mla_workspace_bytes(const Tensor& q, const Pages& pages,
                                      const Tensor& block_table, const Tensor& kv_lengths,
                                      const DenseMlaResult& result,
                                      const DenseMlaOptions& options) {
  return workspace_bytes(dense_call(q, pages, block_table, kv_lengths, as_sparse(options)), result);
}

}  // namespace sparsetile
