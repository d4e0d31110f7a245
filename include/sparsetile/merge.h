#pragma once

#include <span>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

/// Attention over some set of keys. `lse` is float32, shaped as `out` without its last dimension:
/// the natural logarithm of the softmax denominator. A row that saw no key has 0 and -inf.
struct AttentionState {
  Tensor out;
  Tensor lse;
};

/// Combines states over disjoint sets of keys into the state over all of them. `merged` may be
/// one of `parts`. Needs no workspace.
SPARSETILE_API void merge_states(std::span<const AttentionState> parts,
                                 const AttentionState& merged, const Context& context = {});

}  // namespace sparsetile
