#pragma once

#include <string>
#include <vector>

#include "sparsetile/tensor.h"

namespace sparsetile::cli {

/// One query's head with the keys that it sees, at least one, and what an operation made of them.
struct AttentionRow {
  std::vector<float> query;  // [D]
  std::vector<float> keys;   // [n, D]; a key's first `out.size()` numbers are its value
  std::vector<float> out;    // [Dv]
  float lse = 0;
};

struct RowVerdict {
  /// The largest error in `out`, as a share of what is allowed.
  double share = 0;
  /// Empty when the row is right.
  std::string failure;
};

/// Compares with float64 at the default scale, by the library's accuracy rule for `dtype`.
RowVerdict check_attention_row(const AttentionRow& row, DType dtype);

}  // namespace sparsetile::cli
