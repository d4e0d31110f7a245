#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "sparsetile/export.h"
#include "sparsetile/pages.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

/// `[N, D]` in `q`'s type, or pages: plain ones in `q`'s type, `kFp8Index` for e4m3 queries.
using IndexKeys = std::variant<Tensor, Pages>;

struct IndexerOptions {
  /// `[N]` of any floating type: multiplies the scores of flat keys. Pages carry their own scales.
  std::optional<Tensor> k_scale{};
  /// Integers, `[T]` or `[B, S]`: a query's window is `starts <= j < ends`. The default is all.
  std::optional<Tensor> starts{};
  std::optional<Tensor> ends{};
  /// `[B, P]` integers, with pages: each sequence's pages. The keys of an absent page score -inf.
  std::optional<Tensor> block_table{};
  /// `[B + 1]` integers, with pages and a flat `q`: each sequence's run of rows.
  std::optional<Tensor> q_starts{};
  /// Without it, `index_scores` may leave anything outside a row's window, which saves time.
  bool fill_outside = true;
};

struct TopKOptions {
  /// Integers shaped as `scores` without its last dimension: the window `starts <= j < ends`.
  std::optional<Tensor> starts{};
  std::optional<Tensor> ends{};
};

/// `scores[t, j] = k_scale[j] * sum_h weights[t, h] * relu(q[t, h] . k[j])`, and -inf outside the
/// window. `weights` has any floating type, and `scores` is float32.
///
///   flat:    q [T, H, D]     k [N, D]  weights [T, H]     scores [T, N]
///   paged:   q [B, S, H, D]  pages     weights [B, S, H]  scores [B, S, P * page_size]
///   ragged:  q [T, H, D]     pages     weights [T, H]     scores [T, P * page_size]
SPARSETILE_API void index_scores(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                                 const Tensor& scores, const IndexerOptions& options = {},
                                 const Context& context = {});

/// Writes the positions of each row's `k` largest scores to `picks`, ascending, and then -1.
/// `scores` is `[..., N]` of any floating type, and `picks` is int32 `[..., k]`. Ties go to the
/// lower position; NaN and -inf are never picked.
SPARSETILE_API void top_k(const Tensor& scores, std::int64_t k, const Tensor& picks,
                          const TopKOptions& options = {}, const Context& context = {});

/// `top_k` of `index_scores`, bit for bit, in at most 256 MiB of scratch.
SPARSETILE_API void select_tokens(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                                  std::int64_t top_k, const Tensor& picks,
                                  const IndexerOptions& options = {}, const Context& context = {});

// These check the inputs and give the shape of the result.
SPARSETILE_API Dims index_scores_shape(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                                       const IndexerOptions& options = {});
SPARSETILE_API Dims top_k_shape(const Tensor& scores, std::int64_t k,
                                const TopKOptions& options = {});
SPARSETILE_API Dims select_tokens_shape(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                                        std::int64_t top_k, const IndexerOptions& options = {});

// The workspace that the same call needs. It depends on shapes, layouts and options, never on the
// values in a tensor, and is 0 on the CPU.
SPARSETILE_API std::size_t index_scores_workspace_bytes(const Tensor& q, const IndexKeys& k,
                                                        const Tensor& weights, const Tensor& scores,
                                                        const IndexerOptions& options = {});
SPARSETILE_API std::size_t top_k_workspace_bytes(const Tensor& scores, std::int64_t k,
                                                 const Tensor& picks,
                                                 const TopKOptions& options = {});
SPARSETILE_API std::size_t select_tokens_workspace_bytes(const Tensor& q, const IndexKeys& k,
                                                         const Tensor& weights, std::int64_t top_k,
                                                         const Tensor& picks,
                                                         const IndexerOptions& options = {});

}  // namespace sparsetile
