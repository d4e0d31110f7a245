#include "sparsetile/reduce_rows.h"

#include "queue.h"

namespace sparsetile::python {
namespace {

TVMFFIAny call_reduce_rows(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor rows = arguments.tensor({"rows"});
  const Tensor sources = arguments.tensor({"sources"});
  moe::ReduceRowsOptions options;
  options.weights = arguments.optional_tensor({"weights"});
  options.bias = arguments.optional_tensor({"bias"});
  const Tensor out = arguments.tensor({"out"});
  if (!arguments.skip_none()) options.max_sms = arguments.integer("max_sms");
  return queue.run(
      [&](const Context& context) { moe::reduce_rows(rows, sources, out, options, context); });
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(reduce_rows, call_reduce_rows)

}  // namespace sparsetile::python
