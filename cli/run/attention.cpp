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
  const bool dense_keys = !ragged && !job.has("block_table");
  const auto covered = [&](int axis, std::int64_t side) {
    return std::min<std::int64_t>(blocks.shape[axis], INT32_MAX) * side;
  };
  const MaskShape shape{blocks.shape[0], blocks.shape[1],
                        ragged ? covered(2, block.rows) : q.shape[1],
                        dense_keys ? k.shape[1] : covered(3, block.columns), block};
  return block_mask_from_blocks(blocks, shape,
                                job.scratch(DType::kInt32, {block_mask_words(shape)}), function);
}

/// A look-up is clamped, so ids that end early would join the rest to the last document. The
/// lengths of ragged or paged sequences are values, which may lie on a card, so only their count is
/// checked.
MaskFunction load_documents(Job& job, const Tensor& q, const Tensor& k,
                            const AttentionOptions& options) {
  const Tensor ids = job.integers("documents");
  MaskFunction function = masks::document(ids);
  const bool ragged = q.rank() == 3;
  const std::int64_t sequences = ragged ? element_count(options.q_starts->shape) - 1 : q.shape[0];
  if (ids.rank() == 2 && ids.shape[0] != 1 && ids.shape[0] != sequences) {
    fail("run", "documents has shape {}, expected one row, or one for each of {} sequences",
         to_string(ids.shape), sequences);
  }
  if (!ragged && !options.block_table && ids.shape[ids.rank() - 1] < k.shape[1]) {
    fail("run", "documents has shape {}, expected an id for each of {} keys", to_string(ids.shape),
         k.shape[1]);
  }
  return function;
}

/// Pages of one byte an element hold e4m3, whatever type the file gives them.
Tensor load_keys(Job& job, const std::string& name) {
  if (!job.has("block_table") || !job.is_bytes(name)) return job.values(name);
  Tensor pages = job.bytes(name);
  pages.dtype = DType::kFloat8E4M3;
  return pages;
}

void call_attention(Job& job, const AttentionFlags& flags) {
  const Tensor q = job.values("q");
  const Tensor k = load_keys(job, "k");
  const Tensor v = load_keys(job, "v");
  AttentionOptions options = flags.options;
  if (job.has("q_starts")) options.q_starts = job.integers("q_starts");
  if (job.has("kv_starts")) options.kv_starts = job.integers("kv_starts");
  if (job.has("kv_lengths")) options.kv_lengths = job.integers("kv_lengths");
  if (job.has("block_table")) options.block_table = job.integers("block_table");
  if (job.has("k_scale")) options.k_scale = job.floats("k_scale");
  if (job.has("v_scale")) options.v_scale = job.floats("v_scale");
  if (job.has("sink")) options.sink = job.floats("sink");
  if (job.has("q_offset")) {
    if (std::holds_alternative<std::int64_t>(options.q_offset)) {
      fail("run", "q_offset is given twice, as a tensor and as --q-offset");
    }
    options.q_offset = job.integers("q_offset");
  }
  const Dims shape = attention_out_shape(q, k, v, options);

  std::optional<MaskFunction> documents;
  if (job.has("documents")) documents = load_documents(job, q, k, options);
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
                 .inputs = {"q", "k", "v", "q_starts", "kv_starts", "kv_lengths", "block_table",
                            "k_scale", "v_scale", "q_offset", "sink", "documents", "blocks"},
                 .value_inputs = {"q", "k", "v"},
                 .call = [&](Job& job) { call_attention(job, flags); }},
                options, device);
}

}  // namespace sparsetile::cli
