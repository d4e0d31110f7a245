#pragma once

#include <cstdint>
#include <optional>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile::moe {

struct ReduceRowsOptions {
  /// [T, K], of any floating type. The default is 1.
  std::optional<Tensor> weights{};
  /// [T, hidden], of the rows' type. It may be `out` itself.
  std::optional<Tensor> bias{};
  /// The most multiprocessors that a GPU call may occupy. The default is all.
  std::optional<std::int64_t> max_sms{};
};

/// The shape of `out`, which is [T, hidden]. Checks the inputs, but not their memory.
SPARSETILE_API Dims reduce_rows_shape(const Tensor& rows, const Tensor& sources,
                                      const ReduceRowsOptions& options = {});

/// Sums each token's rows. `rows` is [N, hidden], and `sources` is [T, K] of row numbers.
///
/// `out[t]` starts from `bias[t]` or 0, adds `weights[t, k] * rows[sources[t, k]]` for ascending
/// `k`, each by one float32 fused multiply-add, and is rounded once to the rows' type. A source out
/// of range is absent. The bits are the same on every back end. Needs no workspace.
SPARSETILE_API void reduce_rows(const Tensor& rows, const Tensor& sources, const Tensor& out,
                                const ReduceRowsOptions& options = {}, const Context& context = {});

}  // namespace sparsetile::moe
