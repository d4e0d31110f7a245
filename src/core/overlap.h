#pragma once

// What can be told cheaply of the memory that views cover. Deciding whether two strided views meet
// is a knapsack problem, so the tests here say yes only when they are certain.

#include <cstdint>
#include <optional>

#include "sparsetile/tensor.h"

namespace sparsetile {

/// The bytes from a view's lowest element to the end of its highest, counted from `data`.
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

/// Empty for a view with no elements, and nothing if 64 bits cannot count its elements or bytes.
std::optional<ByteRange> checked_byte_range(const Tensor& tensor);

// The rest take views that check_view accepts.

ByteRange byte_range(const Tensor& tensor);

bool surely_overlaps_itself(const Tensor& tensor);

bool surely_overlap(const Tensor& first, const Tensor& second);

/// Whether two views of one shape and type put every element in the same place.
bool is_same_view(const Tensor& first, const Tensor& second);

}  // namespace sparsetile
