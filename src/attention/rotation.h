#pragma once

// `attention` over pages whose keys are stored without their rotary embedding.

#include <cstddef>

#include "sparsetile/attention.h"

namespace sparsetile::attn {

/// Pair `i` of a key's first `R` numbers, `(x, y)`, becomes `factor * (x cos a - y sin a,
/// x sin a + y cos a)`, where `a` is the float32 product of the key's place and `frequencies[b,
/// i]`. The other numbers stay as they are. Queries arrive rotated.
struct KeyRotation {
  /// float32 `[B, R / 2]`, in radians a position. `R` is from 2 to `D`. Any strides.
  Tensor frequencies;
  /// int32 `[B, 2]`: `sinks` and `shift`. The place of the sequence's key `j` is `j` if
  /// `j < sinks`, else `j - shift`. Masks and score functions still see `j`. Any strides.
  Tensor places;
  float factor = 1;
  /// Pair `i` is numbers `2i` and `2i + 1`, and not `i` and `i + R / 2`.
  bool interleaved = false;
};

/// As `attention` and `attention_workspace_bytes`, in the paged form.
void rotated_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const KeyRotation& rotation, const AttentionResult& result,
                       const AttentionOptions& options, const Context& context);
std::size_t rotated_attention_workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v,
                                              const KeyRotation& rotation,
                                              const AttentionResult& result,
                                              const AttentionOptions& options);

}  // namespace sparsetile::attn
