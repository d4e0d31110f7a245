#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "sparsetile/export.h"
#include "sparsetile/pages.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

enum class LseConvention : std::uint8_t {
  /// The sink is part of `lse`, and an empty row has -inf. States merge exactly.
  kStandard,
  /// The sink is left out of `lse`, and an empty row has +inf.
  kFlashMla,
};

/// The keys that a list of indices picks from.
using MlaKeys = std::variant<Tensor, Pages>;

/// A second set of keys under the same softmax. Its members mean what `sparse_mla`'s arguments and
/// options of the same names do. It has as many groups as the first.
struct Source {
  MlaKeys kv;
  Tensor indices;
  std::optional<Tensor> lengths{};
  std::optional<Tensor> block_table{};
  std::int64_t kv_stride = 1;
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
  /// Query `s` sees row `j` when `(j + 1) * kv_stride - 1 <= q_offset + s`. Slots have no
  /// position and are left alone, so some source must be a tensor or have a block table.
  bool causal = false;
  /// A number or `[B]` integers. The default is `N - S`. There is none with pages, `q_starts` or a
  /// `kv_stride` above 1.
  std::variant<std::monostate, std::int64_t, Tensor> q_offset{};
  std::int64_t kv_stride = 1;
  /// Makes a row's bits independent of the other rows of the call.
  bool batch_invariant = false;
  LseConvention lse_convention = LseConvention::kStandard;
  /// `[B, P]` integers: each sequence's pages. With it, indices into pages are positions in the
  /// sequence, not slots. It needs a batched `q`, or `q_starts`.
  std::optional<Tensor> block_table{};
  /// `[B + 1]` integers: each sequence's run of rows in a flat `q`. Other rows come out empty.
  std::optional<Tensor> q_starts{};
  std::optional<Source> extra{};
};

/// Members mean what those of SparseMlaOptions do.
struct DenseMlaOptions {
  std::optional<float> scale{};
  std::int64_t value_dim = 512;
  std::optional<Tensor> sink{};
  /// A sequence's queries are its last tokens, and each sees the tokens up to its own.
  bool causal = true;
  bool batch_invariant = false;
  LseConvention lse_convention = LseConvention::kStandard;
  std::optional<Tensor> q_starts{};
};

struct SparseMlaResult {
  /// Shaped as `q` with `value_dim` last, in `q`'s type.
  Tensor out;
  /// float32, shaped as `out` without its last dimension.
  Tensor lse;
  /// Shaped as `lse`: each row's largest scaled score, the sink left out; -inf for an empty row.
  std::optional<Tensor> max_logits{};
};

using DenseMlaResult = SparseMlaResult;

/// Attends each query to the rows of `kv` that its list in `indices` names.
///
///   flat:     q [T, H, D]     kv [N, G, D]     indices [T, G, K]
///   batched:  q [B, S, H, D]  kv [B, N, G, D]  indices [B, S, G, K]
///   paged:    either q        kv Pages         indices of slots, or of positions in a sequence
///
/// With one group, `kv` and `indices` may leave `G` out. An index out of range is absent.
SPARSETILE_API void sparse_mla(const Tensor& q, const MlaKeys& kv, const Tensor& indices,
                               const SparseMlaResult& result, const SparseMlaOptions& options = {},
                               const Context& context = {});

/// Checks the inputs and gives the shape of `out`.
SPARSETILE_API Dims sparse_mla_out_shape(const Tensor& q, const MlaKeys& kv, const Tensor& indices,
                                         const SparseMlaOptions& options = {});

/// The workspace that the same call needs. It depends on shapes, layouts and options, never on
/// the values in a tensor, and is 0 on the CPU.
SPARSETILE_API std::size_t sparse_mla_workspace_bytes(const Tensor& q, const MlaKeys& kv,
                                                      const Tensor& indices,
                                                      const SparseMlaResult& result,
                                                      const SparseMlaOptions& options = {});

/// Attends each query to the first `kv_lengths [B]` tokens of its sequence, whose pages
/// `block_table [B, P]` lists. `q` is `[B, S, H, D]`, or `[T, H, D]` with `q_starts`.
SPARSETILE_API void dense_mla(const Tensor& q, const Pages& pages, const Tensor& block_table,
                              const Tensor& kv_lengths, const DenseMlaResult& result,
                              const DenseMlaOptions& options = {}, const Context& context = {});

SPARSETILE_API Dims dense_mla_out_shape(const Tensor& q, const Pages& pages,
                                        const Tensor& block_table, const Tensor& kv_lengths,
                                        const DenseMlaOptions& options = {});

SPARSETILE_API std::size_t dense_mla_workspace_bytes(const Tensor& q, const Pages& pages,
                                                     const Tensor& block_table,
                                                     const Tensor& kv_lengths,
                                                     const DenseMlaResult& result,
                                                     const DenseMlaOptions& options = {});

}  // namespace sparsetile
