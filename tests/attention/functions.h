#pragma once

// The mask and score functions of the tests. Their numbers and tables vary, their kernels do not.

#include <cstdint>

#include "sparsetile/expression.h"

namespace sparsetile::test::attn {

/// Documents `[B, L]`, in which head `h` leaves out the distances that are `gaps[h]` modulo 3, and
/// a prefix that all see.
inline MaskFunction mask_function(const Tensor& documents, const Tensor& gaps,
                                  std::int64_t prefix) {
  return MaskFunction([&, id = Table(documents), gap = Table(gaps)](auto b, auto h, auto q,
                                                                    auto kv) {
    return ((id(b, q) == id(b, kv)) & ((gap[h] > 2) | ((q - kv) % 3 != gap[h]))) | (kv < prefix);
  });
}

/// ALiBi, a bias `[H, n]` by distance, and -inf for the keys that are `hidden` modulo 29.
inline ScoreFunction score_function(const Tensor& biases, std::int64_t hidden) {
  return ScoreFunction([&, bias = Table(biases)](auto x, auto, auto h, auto q, auto kv) {
    const Expression distance = math::minimum(math::abs(q - kv), 500);
    return math::where(kv % 29 == hidden, -__builtin_inf(),
                       x * 1.25 - math::exp2(-(h + 5)) * distance + bias(h, q - kv));
  });
}

}  // namespace sparsetile::test::attn
