#include "layout/row_plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/tensor.h"

namespace sparsetile::layout {
namespace {

static_assert(kMaxRowAxes == Dims::kMaxRank - 1);

constexpr std::int64_t kWarpLanes = 32;
/// Far more than any card holds at once. Blocks loop over the rows beyond.
constexpr std::int64_t kMaxBlocks = std::int64_t{1} << 20;

}  // namespace

void RowPlan::admit(const Tensor& tensor) {
  if (element_count(tensor.shape) == 0) return;
  const bool has_columns = tensor.rank() == shape_.rank();
  if (has_columns) {
    chunked_ &= tensor.strides.back() == 1 && shape_.back() % kChunkElements == 0 &&
                reinterpret_cast<std::uintptr_t>(tensor.data) % sizeof(device::Words4) == 0;
  }
  int inner = -1;
  for (int axis = row_axes() - 1; axis >= 0; --axis) {
    if (shape_[axis] == 1) continue;
    if (has_columns) chunked_ &= tensor.strides[axis] % kChunkElements == 0;
    std::int64_t joined_stride = 0;
    separate_[axis] |=
        inner < 0 || __builtin_mul_overflow(tensor.strides[inner], shape_[inner], &joined_stride) ||
        tensor.strides[axis] != joined_stride;
    inner = axis;
  }
}

int RowPlan::lanes_log2() const {
  const std::int64_t accesses = chunked_ ? shape_.back() / kChunkElements : shape_.back();
  return std::bit_width(
      static_cast<unsigned>(std::clamp<std::int64_t>(accesses, 1, kWarpLanes) - 1));
}

RowSpace RowPlan::space() const {
  RowSpace space{};
  space.rows = element_count(leading(shape_));
  space.width = shape_.back();
  space.lanes_log2 = lanes_log2();
  space.chunked = chunked_;
  std::ranges::fill(space.extents, 1);
  for (int axis = row_axes() - 1; axis >= 0; --axis) {
    if (separate_[axis]) ++space.axes;
    if (space.axes > 0) space.extents[space.axes - 1] *= shape_[axis];
  }
  return space;
}

RowView RowPlan::view(const Tensor& tensor) const {
  RowView view{};
  view.data = tensor.data;
  if (element_count(tensor.shape) == 0) return view;
  if (tensor.rank() == shape_.rank()) view.column_stride = tensor.strides.back();
  int axes = 0;
  for (int axis = row_axes() - 1; axis >= 0; --axis) {
    if (separate_[axis]) view.strides[axes++] = tensor.strides[axis];
  }
  return view;
}

gpu::Grid RowPlan::grid() const {
  const std::int64_t block_rows = kRowThreads >> lanes_log2();
  return {.blocks = std::min(ceil_div(element_count(leading(shape_)), block_rows), kMaxBlocks)};
}

}  // namespace sparsetile::layout
