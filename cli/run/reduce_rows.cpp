#include "sparsetile/reduce_rows.h"

#include "commands.h"
#include "run/job.h"

namespace sparsetile::cli {
namespace {

void call_reduce_rows(Job& job, const ReduceRowsFlags& flags) {
  const Tensor rows = job.values("rows");
  const Tensor sources = job.integers("sources");
  moe::ReduceRowsOptions options{.max_sms = flags.max_sms};
  if (job.has("weights")) options.weights = job.floats("weights");
  if (job.has("bias")) options.bias = job.values("bias");
  const Tensor out = job.result("out", rows.dtype, moe::reduce_rows_shape(rows, sources, options));
  moe::reduce_rows(rows, sources, out, options, job.context(0));
}

}  // namespace

void run_reduce_rows(const RunOptions& options, const ReduceRowsFlags& flags, DeviceChoice device) {
  run_operation({.name = "reduce-rows",
                 .inputs = {"rows", "sources", "weights", "bias"},
                 .value_inputs = {"rows", "bias"},
                 .call = [&](Job& job) { call_reduce_rows(job, flags); }},
                options, device);
}

}  // namespace sparsetile::cli
