#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "sparsetile/export.h"
#include "sparsetile/expression.h"
#include "sparsetile/mask.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

/// A logit is scaled, capped and passed through `score`. A pair counts if every mask allows it.
struct AttentionOptions {
  /// The block lists of a function are built within the call.
  std::variant<std::monostate, BlockMask, MaskFunction> mask{};
  std::optional<ScoreFunction> score{};
  /// A query sees the keys up to its own position.
  bool causal = false;
  /// Implies `causal`, and shows this many keys, the query's own among them.
  std::optional<std::int64_t> window{};
  /// Multiplies each dot product. The default is `D ** -0.5`.
  std::optional<float> scale{};
  /// Turns a logit `x` into `softcap * tanh(x / softcap)`.
  std::optional<float> softcap{};
  /// `[Hq]` of any floating type: one more logit a head, whose value is zero.
  std::optional<Tensor> sink{};
  /// Query `i` stands at `q_offset + i`. The default is the BlockMask's if it has one, and else
  /// aligns each sequence's last query with its last key.
  QueryOffset q_offset{};
  /// `[B + 1]` integers each: where each sequence's rows begin in a flat `q`, and in flat keys.
  std::optional<Tensor> q_starts{};
  std::optional<Tensor> kv_starts{};
  /// `[B]` integers, for dense or paged keys: how many of each sequence's keys exist.
  std::optional<Tensor> kv_lengths{};
  /// Makes a row's bits independent of the other rows of the call.
  bool batch_invariant = false;
  /// `[B, P]` integers: each sequence's pages in order. It selects the paged form, and needs
  /// `kv_lengths`. The keys of a page that does not exist are masked.
  std::optional<Tensor> block_table{};
  /// For e4m3 pages: one number or `[Hkv]`, of any floating type, by which the stored keys and
  /// values are multiplied. The default is 1.
  std::optional<Tensor> k_scale{};
  std::optional<Tensor> v_scale{};
};

struct AttentionResult {
  /// Shaped as `q` with `Dv` last, in `q`'s type.
  Tensor out;
  /// float32, shaped as `out` without its last dimension.
  Tensor lse;
};

/// Attends each query to the keys of its sequence that the masks allow.
///
///   dense:   q [B, Lq, Hq, D]  k [B, Lkv, Hkv, D]  v [B, Lkv, Hkv, Dv]
///   ragged:  q [T, Hq, D]      k [N, Hkv, D]       v [N, Hkv, Dv]
///   paged:   q either          k [pages, page_size, Hkv, D]  v [pages, page_size, Hkv, Dv]
///
/// `Hq` is a multiple of `Hkv`, and `D` and `Dv` are from 1 to 576. Pages have `q`'s type or are
/// both e4m3.
SPARSETILE_API void attention(const Tensor& q, const Tensor& k, const Tensor& v,
                              const AttentionResult& result, const AttentionOptions& options = {},
                              const Context& context = {});

/// Checks the inputs and gives the shape of `out`.
SPARSETILE_API Dims attention_out_shape(const Tensor& q, const Tensor& k, const Tensor& v,
                                        const AttentionOptions& options = {});

/// The workspace that the same call needs. It depends on shapes, layouts and options, never on
/// the values in a tensor, and is 0 on the CPU.
SPARSETILE_API std::size_t attention_workspace_bytes(const Tensor& q, const Tensor& k,
                                                     const Tensor& v, const AttentionResult& result,
                                                     const AttentionOptions& options = {});

}  // namespace sparsetile
