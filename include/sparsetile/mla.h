#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

enum class LseConvention : std::uint8_t {
  /// The sink is part of `lse`, and an empty row has -inf. States merge exactly.
  kStandard,
  /// The sink is left out of `lse`, and an empty row has +inf.
  kFlashMla,
};

struct SparseMlaOptions {
  /// Multiplies each dot product. The default is `D ** -0.5`.
  std::optional<float> scale{};
  /// A key's first `value_dim` numbers are its value.
  std::int64_t value_dim = 512;
  /// `[T]` or `[B, S]` integers: how many leading entries of each list count.
  std::optional<Tensor> lengths{};
  /// `[H]` of any floating type: one more logit a head, whose value is zero.
  std::optional<Tensor> sink{};
  /// Query `s` sees row `j` when `(j + 1) * kv_stride - 1 <= q_offset + s`.
  bool causal = false;
  /// A number or `[B]` integers. The default is `N - S`; a `kv_stride` above 1 has no default.
  std::variant<std::monostate, std::int64_t, Tensor> q_offset{};
  std::int64_t kv_stride = 1;
  /// Makes a row's bits independent of the other rows of the call.
  bool batch_invariant = false;
  LseConvention lse_convention = LseConvention::kStandard;
};

struct SparseMlaResult {
  /// Shaped as `q` with `value_dim` last, in `q`'s type.
  Tensor out;
  /// float32, shaped as `out` without its last dimension.
  Tensor lse;
  /// Shaped as `lse`: each row's largest scaled score, the sink left out; -inf for an empty row.
  std::optional<Tensor> max_logits{};
};

/// Attends each query to the rows of `kv` that its list in `indices` names.
///
///   flat:     q [T, H, D]     kv [N, G, D]     indices [T, G, K]
///   batched:  q [B, S, H, D]  kv [B, N, G, D]  indices [B, S, G, K]
///
/// With one group, `kv` and `indices` may leave `G` out. An index out of range is absent.
SPARSETILE_API void sparse_mla(const Tensor& q, const Tensor& kv, const Tensor& indices,
                               const SparseMlaResult& result, const SparseMlaOptions& options = {},
                               const Context& context = {});

/// Checks the inputs and gives the shape of `out`.
SPARSETILE_API Dims sparse_mla_out_shape(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                         const SparseMlaOptions& options = {});

/// The workspace that the same call needs. It depends on shapes, layouts and options, never on
/// the values in a tensor, and is 0 on the CPU.
SPARSETILE_API std::size_t sparse_mla_workspace_bytes(const Tensor& q, const Tensor& kv,
                                                      const Tensor& indices,
                                                      const SparseMlaResult& result,
                                                      const SparseMlaOptions& options = {});

}  // namespace sparsetile
