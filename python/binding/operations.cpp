#include <vector>

#include "queue.h"
#include "sparsetile/merge.h"
#include "sparsetile/mla.h"

namespace sparsetile::python {
namespace {

TVMFFIAny call_sparse_mla(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor q = arguments.tensor({"q"});
  const Tensor kv = arguments.tensor({"kv"});
  const Tensor indices = arguments.tensor({"indices"});
  SparseMlaOptions options;
  options.lengths = arguments.optional_tensor({"lengths"});
  options.sink = arguments.optional_tensor({"sink"});
  if (!arguments.skip_none()) options.q_offset = arguments.tensor({"q_offset"});
  const SparseMlaResult result{arguments.tensor({"out"}), arguments.tensor({"lse"}),
                               arguments.optional_tensor({"max_logits"})};
  if (!arguments.skip_none()) options.scale = static_cast<float>(arguments.real("scale"));
  options.value_dim = arguments.integer("value_dim");
  options.causal = arguments.boolean("causal");
  if (!arguments.skip_none()) options.q_offset = arguments.integer("q_offset");
  options.kv_stride = arguments.integer("kv_stride");
  options.batch_invariant = arguments.boolean("batch_invariant");
  if (arguments.boolean("flash_mla")) options.lse_convention = LseConvention::kFlashMla;

  const std::size_t bytes = sparse_mla_workspace_bytes(q, kv, indices, result, options);
  return queue.run(q.device, bytes, [&](const Context& context) {
    sparse_mla(q, kv, indices, result, options, context);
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
  return queue.run(merged.out.device, 0,
                   [&](const Context& context) { merge_states(parts, merged, context); });
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(sparse_mla, call_sparse_mla)
SPARSETILE_EXPORT_TO_PYTHON(merge_states, call_merge_states)

}  // namespace sparsetile::python
