#include "commands.h"
#include "core/errors.h"
#include "core/tensor.h"
#include "run/job.h"

namespace sparsetile::cli {
namespace {

BlockMask load_blocks(Job& job, const Tensor& q, const Tensor& k, BlockSize block,
                      const std::optional<MaskFunction>& function) {
  Tensor blocks = job.bools("blocks");
  if (blocks.rank() != 2 && blocks.rank() != 4) {
    fail("run", "blocks has shape {}, expected [rows, columns] or [B | 1, H | 1, rows, columns]",
         to_string(blocks.shape));
  }
  while (blocks.rank() < 4) blocks = with_unit_axis(blocks, 0);
  const bool ragged = q.rank() == 3;
  const auto covered = [&](int axis, std::int64_t side) {
    return std::min<std::int64_t>(blocks.shape[axis], INT32_MAX) * side;
  };
  const MaskShape shape{blocks.shape[0], blocks.shape[1],
                        ragged ? covered(2, block.rows) : q.shape[1],
                        ragged ? covered(3, block.columns) : k.shape[1], block};
  return block_mask_from_blocks(blocks, shape,
                                job.scratch(DType::kInt32, {block_mask_words(shape)}), function);
}

void call_attention(Job& job, const AttentionFlags& flags) {
  const Tensor q = job.values("q");
  const Tensor k = job.values("k");
  const Tensor v = job.values("v");
  AttentionOptions options = flags.options;
  if (job.has("q_starts")) options.q_starts = job.integers("q_starts");
  if (job.has("kv_starts")) options.kv_starts = job.integers("kv_starts");
  if (job.has("kv_lengths")) options.kv_lengths = job.integers("kv_lengths");
  if (job.has("sink")) options.sink = job.floats("sink");
  if (job.has("q_offset")) {
    if (std::holds_alternative<std::int64_t>(options.q_offset)) {
      fail("run", "q_offset is given twice, as a tensor and as --q-offset");
    }
    options.q_offset = job.integers("q_offset");
  }
  const Dims shape = attention_out_shape(q, k, v, options);

  std::optional<MaskFunction> documents;
  if (job.has("documents")) documents = masks::document(job.integers("documents"));
  if (job.has("blocks")) {
    options.mask = load_blocks(job, q, k, flags.block, documents);
  } else if (documents) {
    options.mask = *documents;
  }

  const AttentionResult result{job.result("out", q.dtype, shape),
                               job.result("lse", DType::kFloat32, leading(shape))};
  attention(q, k, v, result, options,
            job.context(attention_workspace_bytes(q, k, v, result, options)));
}

}  // namespace

void run_attention(const RunOptions& options, const AttentionFlags& flags, DeviceChoice device) {
  run_operation({.name = "attention",
                 .inputs = {"q", "k", "v", "q_starts", "kv_starts", "kv_lengths", "q_offset",
                            "sink", "documents", "blocks"},
                 .value_inputs = {"q", "k", "v"},
                 .call = [&](Job& job) { call_attention(job, flags); }},
                options, device);
}

}  // namespace sparsetile::cli
