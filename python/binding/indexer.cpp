#include "sparsetile/indexer.h"

#include "pages.h"
#include "queue.h"

namespace sparsetile::python {
namespace {

/// The arguments that index_scores and select_tokens share: all but the last.
struct Scoring {
  Tensor q;
  IndexKeys k;
  Tensor weights;
  IndexerOptions options;
  Tensor result;
};

Scoring next_scoring(Arguments& arguments) {
  Scoring call;
  call.q = arguments.tensor({"q"});
  const Tensor k = arguments.tensor({"k"});
  call.weights = arguments.tensor({"weights"});
  call.options.k_scale = arguments.optional_tensor({"k_scale"});
  call.options.starts = arguments.optional_tensor({"starts"});
  call.options.ends = arguments.optional_tensor({"ends"});
  call.options.block_table = arguments.optional_tensor({"block_table"});
  call.options.q_starts = arguments.optional_tensor({"q_starts"});
  call.result = arguments.tensor({"out"});
  call.k = next_keys(arguments, k);
  return call;
}

TVMFFIAny call_index_scores(Arguments& arguments) {
  Queue queue(arguments);
  Scoring call = next_scoring(arguments);
  call.options.fill_outside = arguments.boolean("fill_outside");
  return queue.run([&](const Context& context) {
    index_scores(call.q, call.k, call.weights, call.result, call.options, context);
  });
}

TVMFFIAny call_select_tokens(Arguments& arguments) {
  Queue queue(arguments);
  const Scoring call = next_scoring(arguments);
  const std::int64_t count = arguments.integer("top_k");
  return queue.run([&](const Context& context) {
    select_tokens(call.q, call.k, call.weights, count, call.result, call.options, context);
  });
}

TVMFFIAny call_top_k(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor scores = arguments.tensor({"scores"});
  const TopKOptions options{arguments.optional_tensor({"starts"}),
                            arguments.optional_tensor({"ends"})};
  const Tensor picks = arguments.tensor({"out"});
  const std::int64_t count = arguments.integer("k");
  return queue.run([&](const Context& context) { top_k(scores, count, picks, options, context); });
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(index_scores, call_index_scores)
SPARSETILE_EXPORT_TO_PYTHON(select_tokens, call_select_tokens)
SPARSETILE_EXPORT_TO_PYTHON(top_k, call_top_k)

}  // namespace sparsetile::python
