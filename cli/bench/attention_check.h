#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "bench/workload.h"
#include "sparsetile/tensor.h"

namespace sparsetile::cli {

/// One query's head with the keys that it sees, at least one, and what an operation made of them.
struct AttentionRow {
  std::vector<float> query;  // [D]
  std::vector<float> keys;   // [n, D]
  std::vector<float> out;    // [Dv]
  float lse = 0;
  /// [n, Dv]; if empty, a key's first Dv numbers are its value.
  std::vector<float> values{};
};

struct RowVerdict {
  /// The largest error in `out`, as a share of what is allowed.
  double share = 0;
  /// Empty when the row is right.
  std::string failure;
};

/// Compares with float64 at the default scale, by the library's accuracy rule for `dtype`.
RowVerdict check_attention_row(const AttentionRow& row, DType dtype);

/// Checks the first and the last row of a result, and some random ones. Row `r` is query
/// `r / heads` in head `r % heads`. `read_row` is called from several threads.
SpotCheck check_attention_rows(std::int64_t queries, std::int64_t heads, DType dtype,
                               const std::function<AttentionRow(std::int64_t row)>& read_row);

}  // namespace sparsetile::cli
