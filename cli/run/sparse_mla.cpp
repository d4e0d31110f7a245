#include "commands.h"
#include "core/errors.h"
#include "core/tensor.h"
#include "run/job.h"

namespace sparsetile::cli {
namespace {

void call_sparse_mla(Job& job, SparseMlaOptions options, bool max_logits) {
  const Tensor q = job.values("q");
  const Tensor kv = job.values("kv");
  const Tensor indices = job.integers("indices");
  if (job.has("lengths")) options.lengths = job.integers("lengths");
  if (job.has("sink")) options.sink = job.floats("sink");
  const bool offset_is_flag = std::holds_alternative<std::int64_t>(options.q_offset);
  if (job.has("q_offset")) {
    if (offset_is_flag) fail("run", "q_offset is given twice, as a tensor and as --q-offset");
    if (options.causal) options.q_offset = job.integers("q_offset");
  }
  if (!options.causal && (offset_is_flag || job.has("q_offset") || options.kv_stride != 1)) {
    job.note("q_offset and kv_stride have no effect without --causal");
  }

  const Dims shape = sparse_mla_out_shape(q, kv, indices, options);
  SparseMlaResult result{job.result("out", q.dtype, shape),
                         job.result("lse", DType::kFloat32, leading(shape))};
  if (max_logits) result.max_logits = job.result("max_logits", DType::kFloat32, leading(shape));
  sparse_mla(q, kv, indices, result, options,
             job.context(sparse_mla_workspace_bytes(q, kv, indices, result, options)));
}

}  // namespace

void run_sparse_mla(const RunOptions& options, const SparseMlaFlags& flags, DeviceChoice device) {
  run_operation({.name = "sparse-mla",
                 .inputs = {"q", "kv", "indices", "lengths", "sink", "q_offset"},
                 .value_inputs = {"q", "kv"},
                 .call = [&](Job& job) { call_sparse_mla(job, flags.options, flags.max_logits); }},
                options, device);
}

}  // namespace sparsetile::cli
