#pragma once

// `attention` with the options that only the KV cache uses.

#include <cstddef>
#include <memory>
#include <optional>

#include "mask/kernels/blocks.h"
#include "sparsetile/attention.h"

namespace sparsetile::attn {

/// Pair `i` of a key's first `R` numbers, `(x, y)`, becomes `factor * (x cos a - y sin a,
/// x sin a + y cos a)`, where `a` is the float32 product of the key's place and `frequencies[b,
/// i]`. The other numbers stay as they are. The result is rounded to `q`'s type, as a stored key
/// would be, before any `k_scale`. Queries arrive rotated.
struct KeyRotation {
  /// float32 `[B, R / 2]`, in radians a position. `R` is from 2 to `D`. Any strides.
  Tensor frequencies;
  /// int32 `[B, 2]`: `sinks` and `shift`. The place of the sequence's key `j` is `j` if
  /// `j < sinks`, else `j - shift`. Masks and score functions still see `j`. Any strides.
  Tensor places;
  float factor = 1;
  /// Pair `i` is numbers `2i` and `2i + 1`, and not `i` and `i + R / 2`.
  bool interleaved = false;
  /// int32 `[T]`, with a flat `q`: the places of each sequence's last keys, by the row of the query
  /// that each came with. They replace the rule above. Any stride.
  std::optional<Tensor> positions{};
};

struct Extras {
  /// Only in the paged form.
  std::optional<KeyRotation> rotation{};
  /// Lists of the mask function in the options, which the call then does not build. They lie on
  /// `q`'s device, are not checked, and may have more rows and words than the call needs.
  std::optional<mask::Blocks> lists{};
};

class Call;

/// A call of `attention`, checked and planned. Its arguments must outlive it.
class PreparedCall {
 public:
  PreparedCall(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionResult& result,
               const AttentionOptions& options, const Extras& extras);
  ~PreparedCall();

  std::size_t workspace_bytes() const;

  /// Takes `q` from another address. Both are 16-byte aligned, unless they are the same.
  void move_queries(void* data);

  void run(const Context& context);

 private:
  std::unique_ptr<Call> call_;
};

}  // namespace sparsetile::attn
