#pragma once

#include <cstdint>
#include <span>

#include "core/tensor.h"
#include "sparsetile/merge.h"

namespace sparsetile::merge {

/// A checked call. Every `out` has one shape and one floating type, and any strides. `merged.out`
/// and `merged.lse` may each be the very view that a part has, so an element is written only after
/// every part's has been read.
///
/// A part whose `lse` is -inf adds nothing, whatever its `out` holds. If any has +inf, the row is
/// 0 and +inf. Sums are float32, and rounded once.
struct Problem {
  std::span<const AttentionState> parts;
  AttentionState merged;

  std::int64_t rows() const { return element_count(merged.lse.shape); }
  std::int64_t width() const { return merged.out.shape.back(); }
  /// Where a row starts in any `out` or `lse` of the call, in elements.
  std::int64_t row_offset(const Tensor& tensor, std::int64_t row) const {
    return offset_of(merged.lse.shape, tensor.strides, row);
  }
};

// The back ends. There are at least one part and one row; the width may be 0.
void run_on_cpu(const Problem& problem);
void run_on_gpu(const Problem& problem, const Context& context);

}  // namespace sparsetile::merge
