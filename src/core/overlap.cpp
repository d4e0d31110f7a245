#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/tensor.h"

namespace sparsetile {
namespace {

/// Unsigned, so that the distance between any two pointers is defined.
std::uintptr_t address(const Tensor& tensor, std::int64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) + static_cast<std::uintptr_t>(bytes);
}

/// Looks for the element that holds a byte, taking the longest steps first. That finds it in every
/// view made by slicing and permuting an array.
bool holds_byte(const Tensor& tensor, const ByteRange& range, std::uintptr_t byte) {
  const std::uintptr_t distance = byte - address(tensor, range.begin);
  if (distance >= static_cast<std::uintptr_t>(range.size())) return false;
  std::int64_t left = static_cast<std::int64_t>(distance) / size_of(tensor.dtype);
  Dims steps = tensor.strides;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    steps[axis] = tensor.shape[axis] > 1 ? std::abs(steps[axis]) : 0;
  }
  while (left > 0) {
    const auto axis = static_cast<int>(std::ranges::max_element(steps) - steps.begin());
    if (steps[axis] == 0) return false;
    left -= std::min(left / steps[axis], tensor.shape[axis] - 1) * steps[axis];
    steps[axis] = 0;
  }
  return true;
}

bool holds_an_end_of(const Tensor& tensor, const ByteRange& range, const Tensor& other,
                     const ByteRange& other_range) {
  return holds_byte(tensor, range, address(other, 0)) ||
         holds_byte(tensor, range, address(other, other_range.begin)) ||
         holds_byte(tensor, range, address(other, other_range.end - 1));
}

}  // namespace

std::optional<ByteRange> checked_byte_range(const Tensor& tensor) {
  ByteRange range{0, size_of(tensor.dtype)};
  std::int64_t count = 1;
  bool empty = false;
  bool too_many = false;
  bool too_far = false;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t extent = tensor.shape[axis];
    empty |= extent == 0;
    if (extent <= 1) continue;
    too_many |= __builtin_mul_overflow(count, extent, &count);
    std::int64_t reach = 0;
    too_far |= __builtin_mul_overflow(tensor.strides[axis], extent - 1, &reach);
    too_far |= __builtin_mul_overflow(reach, size_of(tensor.dtype), &reach);
    std::int64_t& side = reach < 0 ? range.begin : range.end;
    too_far |= __builtin_add_overflow(side, reach, &side);
  }
  if (too_many) return std::nullopt;
  if (empty) return ByteRange{};
  if (too_far || range.end > std::numeric_limits<std::int64_t>::max() + range.begin) {
    return std::nullopt;
  }
  return range;
}

ByteRange byte_range(const Tensor& tensor) {
  return checked_byte_range(tensor).value_or(ByteRange{});
}

bool surely_overlaps_itself(const Tensor& tensor) {
  const std::int64_t count = element_count(tensor.shape);
  if (count == 0) return false;
  if (count > byte_range(tensor).size() / size_of(tensor.dtype)) return true;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t step = std::abs(tensor.strides[axis]);
    if (step == 0) return true;
    // Some steps along this axis may land where one step along another does.
    for (int other = 0; other < tensor.rank(); ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const std::int64_t leap = std::abs(tensor.strides[other]);
      if (leap >= step && leap <= step * (tensor.shape[axis] - 1) && leap % step == 0) return true;
    }
  }
  return false;
}

bool surely_overlap(const Tensor& first, const Tensor& second) {
  const ByteRange first_range = byte_range(first);
  const ByteRange second_range = byte_range(second);
  if (first_range.size() == 0 || second_range.size() == 0) return false;
  return holds_an_end_of(first, first_range, second, second_range) ||
         holds_an_end_of(second, second_range, first, first_range);
}

bool is_same_view(const Tensor& first, const Tensor& second) {
  if (first.data != second.data) return false;
  for (int axis = 0; axis < first.rank(); ++axis) {
    if (first.shape[axis] > 1 && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

}  // namespace sparsetile
