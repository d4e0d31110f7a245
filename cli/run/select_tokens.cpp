#include "commands.h"
#include "run/job.h"
#include "sparsetile/indexer.h"

namespace sparsetile::cli {
namespace {

IndexKeys load_keys(Job& job, std::int64_t page_size) {
  if (!job.has("block_table")) {
    if (page_size != 0) job.note("--page-size has no effect without block_table");
    return job.values("k");
  }
  if (job.is_bytes("k")) return Pages{job.bytes("k"), PageFormat::kFp8Index, page_size};
  return Pages{job.values("k"), PageFormat::kPlain, page_size};
}

void call_select_tokens(Job& job, const SelectTokensFlags& flags) {
  const Tensor q = job.values("q");
  const IndexKeys k = load_keys(job, flags.page_size);
  const Tensor weights = job.floats("weights");
  IndexerOptions options;
  if (job.has("k_scale")) options.k_scale = job.floats("k_scale");
  if (job.has("starts")) options.starts = job.integers("starts");
  if (job.has("ends")) options.ends = job.integers("ends");
  if (job.has("block_table")) options.block_table = job.integers("block_table");
  if (job.has("q_starts")) options.q_starts = job.integers("q_starts");

  const std::int64_t top_k = flags.top_k;
  const Tensor picks =
      job.result("picks", DType::kInt32, select_tokens_shape(q, k, weights, top_k, options));
  select_tokens(q, k, weights, top_k, picks, options,
                job.context(select_tokens_workspace_bytes(q, k, weights, top_k, picks, options)));
}

}  // namespace

void run_select_tokens(const RunOptions& options, const SelectTokensFlags& flags,
                       DeviceChoice device) {
  run_operation(
      {.name = "select-tokens",
       .inputs = {"q", "k", "weights", "k_scale", "starts", "ends", "block_table", "q_starts"},
       .value_inputs = {"q", "k"},
       .call = [&](Job& job) { call_select_tokens(job, flags); }},
      options, device);
}

}  // namespace sparsetile::cli
