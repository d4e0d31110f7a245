#pragma once

#include "arguments.h"
#include "sparsetile/attention.h"

namespace sparsetile::python {

struct AttentionCall {
  Tensor q;
  Tensor k;
  Tensor v;
  AttentionResult result;
  AttentionOptions options;
};

/// The inputs, results and scalars of `attention`.
AttentionCall next_attention_call(Arguments& arguments);

}  // namespace sparsetile::python
