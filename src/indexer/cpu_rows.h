#pragma once

// How the CPU back end cuts a problem into blocks of rows and runs of columns.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>

#include "core/tensor.h"
#include "indexer/problem.h"

namespace sparsetile::indexer {

struct Columns {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return std::max<std::int64_t>(end - begin, 0); }
  Columns within(const Columns& other) const {
    return {.begin = std::max(begin, other.begin), .end = std::min(end, other.end)};
  }
  /// The shortest run that holds both.
  Columns joined(const Columns& other) const {
    if (size() == 0 || other.size() == 0) return size() == 0 ? other : *this;
    return {.begin = std::min(begin, other.begin), .end = std::max(end, other.end)};
  }
};

/// Neighbouring rows that have the same keys.
struct RowBlock {
  static constexpr std::int64_t kPadding = -1;

  /// Counts through [B, S].
  std::int64_t first;
  int rows;
  std::int64_t sequence;
};

/// Where a row starts in a tensor shaped [B, S, ...].
inline std::int64_t row_offset(const Tensor& tensor, std::int64_t row) {
  return row / tensor.shape[1] * tensor.strides[0] + row % tensor.shape[1] * tensor.strides[1];
}

inline Columns window_of(const Windows& windows, std::int64_t row, std::int64_t columns) {
  const auto bound = [&](const std::optional<Tensor>& bounds, std::int64_t otherwise) {
    if (!bounds) return otherwise;
    const std::int64_t given = load_integer(bounds->data, bounds->dtype, row_offset(*bounds, row));
    return std::clamp<std::int64_t>(given, 0, columns);
  };
  return {.begin = bound(windows.starts, 0), .end = bound(windows.ends, columns)};
}

/// Takes scores of a block's row, from `column` on. Each row's come in order of position.
using ScoreSink = std::function<void(int row, std::int64_t column, std::span<const float> scores)>;

}  // namespace sparsetile::indexer
