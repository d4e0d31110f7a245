#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "sparsetile/tensor.h"

namespace sparsetile::cli {

/// One query of select_tokens, whose window starts at 0.
struct SelectionRow {
  /// [H, D]
  std::vector<float> query;
  std::vector<float> weights;
  std::int64_t keys = 0;
  /// Writes the D numbers of a key, times its scale.
  std::function<void(std::int64_t position, std::span<double> key)> read_key;
  std::vector<std::int32_t> picks;
};

struct SelectionVerdict {
  /// How far an unpicked key outscores a pick, as a share of what their errors allow.
  double share = 0;
  /// Empty when the row is right.
  std::string failure;
};

/// Compares the picks with float64 scores. `dtype` is that of the query.
SelectionVerdict check_selection_row(const SelectionRow& row, DType dtype);

}  // namespace sparsetile::cli
