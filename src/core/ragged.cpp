#include "core/ragged.h"

#include <algorithm>

#include "core/tensor.h"

namespace sparsetile {

RaggedRows::RaggedRows(const Tensor& starts, std::int64_t rows) {
  for (std::int64_t i = 0; i < starts.shape[0]; ++i) {
    const std::int64_t start = integer_at(starts, i);
    starts_.push_back(std::clamp<std::int64_t>(start, 0, rows));
  }
  sorted_ = starts_;
  std::ranges::sort(sorted_);
}

std::optional<RowPlace> RaggedRows::place(std::int64_t row) const {
  const auto above = std::ranges::upper_bound(sorted_, row);
  if (above == sorted_.begin() || above == sorted_.end()) return std::nullopt;
  const std::int64_t sequence = above - sorted_.begin() - 1;
  return RowPlace{sequence, row - starts_[sequence], starts_[sequence + 1] - starts_[sequence]};
}

std::int64_t check_starts_shape(const Checks& check, const Argument& starts) {
  check.integer(starts);
  if (starts->rank() != 1 || starts->shape[0] == 0) {
    check.fail("{} has shape {}, expected [B + 1]", to_string(starts), to_string(starts->shape));
  }
  return starts->shape[0] - 1;
}

void check_starts_values(const Checks& check, const Argument& starts, std::int64_t rows) {
  std::int64_t previous = 0;
  for (std::int64_t i = 0; i < starts->shape[0]; ++i) {
    const std::int64_t start = integer_at(*starts.tensor, i);
    if (start < previous || start > rows) {
      check.fail("{} holds {} at entry {}, expected from {} to {}", to_string(starts), start, i,
                 previous, rows);
    }
    previous = start;
  }
}

}  // namespace sparsetile
