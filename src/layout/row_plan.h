#pragma once

#include <array>

#include "gpu/launch.h"
#include "layout/kernels/rows.h"
#include "sparsetile/tensor.h"

namespace sparsetile::layout {

/// Plans a row kernel over views of one shape, whose last dimension is the row. Axes that every
/// view lets it join become one, so that a kernel seldom divides. Admit all views first.
class RowPlan {
 public:
  explicit RowPlan(const Dims& shape) : shape_(shape) {}

  /// `tensor` has the shape and a 16-bit type, or has one number of any type for each row.
  void admit(const Tensor& tensor);

  RowSpace space() const;
  RowView view(const Tensor& tensor) const;
  gpu::Grid grid() const;

 private:
  int row_axes() const { return shape_.rank() - 1; }
  int lanes_log2() const;

  Dims shape_;
  /// The axes that cannot join the axis inside them.
  std::array<bool, Dims::kMaxRank> separate_{};
  bool chunked_ = true;
};

}  // namespace sparsetile::layout
