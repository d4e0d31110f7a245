#include "sparsetile/mla.h"

#include <utility>
#include <vector>

#include "pages.h"
#include "queue.h"
#include "sparsetile/merge.h"

namespace sparsetile::python {
namespace {

/// The five scalars that come first in both operations.
template <class Options>
void read_common_scalars(Arguments& arguments, Options& options) {
  if (!arguments.skip_none()) options.scale = static_cast<float>(arguments.real("scale"));
  options.value_dim = arguments.integer("value_dim");
  options.causal = arguments.boolean("causal");
  options.batch_invariant = arguments.boolean("batch_invariant");
  if (arguments.boolean("flash_mla")) options.lse_convention = LseConvention::kFlashMla;
}

/// FlashMLA's decode has one length a sequence. A view made in Python would take microseconds.
void repeat_for_each_query(std::optional<Tensor>& lengths, const Tensor& q) {
  if (!lengths || lengths->rank() != 1 || q.rank() != 4) return;
  lengths->shape = {lengths->shape[0], q.shape[1]};
  lengths->strides = {lengths->strides[0], 0};
}

/// Likewise, its `lse` is [B, H, S].
void put_heads_last(Tensor& lse) {
  if (lse.rank() != 3) return;
  std::swap(lse.shape[1], lse.shape[2]);
  std::swap(lse.strides[1], lse.strides[2]);
}

TVMFFIAny call_sparse_mla(Arguments& arguments) {
  Queue queue(arguments);
  SparseMlaOptions options;
  const Tensor q = arguments.tensor({"q"});
  options.sink = arguments.optional_tensor({"sink"});
  if (!arguments.skip_none()) options.q_offset = arguments.tensor({"q_offset"});
  options.q_starts = arguments.optional_tensor({"q_starts"});
  const Tensor kv_data = arguments.tensor({"kv"});
  const Tensor indices = arguments.tensor({"indices"});
  options.lengths = arguments.optional_tensor({"lengths"});
  options.block_table = arguments.optional_tensor({"block_table"});
  const std::optional<Tensor> extra_data = arguments.optional_tensor({"extra.kv"});
  const std::optional<Tensor> extra_indices = arguments.optional_tensor({"extra.indices"});
  std::optional<Tensor> extra_lengths = arguments.optional_tensor({"extra.lengths"});
  const std::optional<Tensor> extra_table = arguments.optional_tensor({"extra.block_table"});
  SparseMlaResult result{arguments.tensor({"out"}), arguments.tensor({"lse"}),
                         arguments.optional_tensor({"max_logits"})};

  read_common_scalars(arguments, options);
  if (options.lse_convention == LseConvention::kFlashMla) {
    repeat_for_each_query(options.lengths, q);
    repeat_for_each_query(extra_lengths, q);
    if (!result.max_logits) put_heads_last(result.lse);
  }
  if (!arguments.skip_none()) options.q_offset = arguments.integer("q_offset");
  options.kv_stride = arguments.integer("kv_stride");
  const MlaKeys kv = next_keys(arguments, kv_data);
  if (!arguments.skip_none()) {  // Only a second source has a stride.
    const std::int64_t stride = arguments.integer("extra.kv_stride");
    if (!extra_data || !extra_indices) {
      arguments.check().fail("extra.{} is missing, expected an array",
                             extra_data ? "indices" : "kv");
    }
    options.extra = Source{next_keys(arguments, *extra_data), *extra_indices, extra_lengths,
                           extra_table, stride};
  }

  return queue.run(
      [&](const Context& context) { sparse_mla(q, kv, indices, result, options, context); });
}

TVMFFIAny call_dense_mla(Arguments& arguments) {
  Queue queue(arguments);
  DenseMlaOptions options;
  const Tensor q = arguments.tensor({"q"});
  const Tensor data = arguments.tensor({"pages"});
  const Tensor table = arguments.tensor({"block_table"});
  const Tensor lengths = arguments.tensor({"kv_lengths"});
  options.sink = arguments.optional_tensor({"sink"});
  options.q_starts = arguments.optional_tensor({"q_starts"});
  DenseMlaResult result{arguments.tensor({"out"}), arguments.tensor({"lse"})};
  read_common_scalars(arguments, options);
  if (options.lse_convention == LseConvention::kFlashMla) put_heads_last(result.lse);
  const Pages pages = next_pages(arguments, data);

  return queue.run([&](const Context& context) {
    dense_mla(q, pages, table, lengths, result, options, context);
  });
}

TVMFFIAny call_merge_states(Arguments& arguments) {
  Queue queue(arguments);
  std::vector<AttentionState> parts;
  parts.reserve(arguments.remaining() / 2);
  while (arguments.remaining() > 2) {
    parts.push_back({arguments.tensor({"out", nullptr, "parts", parts.size()}),
                     arguments.tensor({"lse", nullptr, "parts", parts.size()})});
  }
  const AttentionState merged{arguments.tensor({"out"}), arguments.tensor({"lse"})};
  return queue.run([&](const Context& context) { merge_states(parts, merged, context); });
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(sparse_mla, call_sparse_mla)
SPARSETILE_EXPORT_TO_PYTHON(dense_mla, call_dense_mla)
SPARSETILE_EXPORT_TO_PYTHON(merge_states, call_merge_states)

}  // namespace sparsetile::python
