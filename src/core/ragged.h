#pragma once

// The rule by which every back end reads `q_starts [B + 1]`, whatever it holds. Entries are first
// clamped to 0..T. Row t belongs to sequence b = (the number of entries <= t) - 1, and is padding
// unless 0 <= b < B. Its position is t - q_starts[b], of q_starts[b + 1] - q_starts[b] queries.

#include <cstdint>
#include <optional>
#include <vector>

#include "core/checks.h"

namespace sparsetile {

/// Where a row stands. With starts out of order, `position` and `count` may be anything in -T..T.
struct RowPlace {
  std::int64_t sequence;
  std::int64_t position;
  std::int64_t count;
};

class RaggedRows {
 public:
  /// `starts` holds at least one integer, in host memory. `rows` is T.
  RaggedRows(const Tensor& starts, std::int64_t rows);

  /// Nothing for a padding row.
  std::optional<RowPlace> place(std::int64_t row) const;

 private:
  std::vector<std::int64_t> starts_;
  std::vector<std::int64_t> sorted_;
};

/// Checks that `starts` is `[B + 1]` integers, and gives B.
std::int64_t check_starts_shape(const Checks& check, const Argument& starts);

/// For SPARSETILE_CHECK: throws unless `starts`, in host memory, ascends within 0..rows.
void check_starts_values(const Checks& check, const Argument& starts, std::int64_t rows);

}  // namespace sparsetile
