#include "bench/select_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace sparsetile::cli {
namespace {

struct Score {
  double value = 0;
  /// The sum of the products' magnitudes.
  double magnitude = 0;
};

std::vector<Score> exact_scores(const SelectionRow& row) {
  const std::size_t heads = row.weights.size();
  const std::size_t head_dim = row.query.size() / heads;
  std::vector<double> by_column(row.query.size());  // [D, H]
  std::vector<double> column_magnitudes(head_dim);
  for (std::size_t i = 0; i < row.query.size(); ++i) {
    by_column[i % head_dim * heads + i / head_dim] = row.query[i];
    column_magnitudes[i % head_dim] += std::abs(row.query[i] * row.weights[i / head_dim]);
  }
  std::vector<Score> scores(row.keys);
  std::vector<double> key(head_dim);
  std::vector<double> dots(heads);
  for (std::int64_t position = 0; position < row.keys; ++position) {
    row.read_key(position, key);
    std::ranges::fill(dots, 0);
    Score& score = scores[position];
    for (std::size_t d = 0; d < head_dim; ++d) {
      const double number = key[d];
#pragma omp simd
      for (std::size_t h = 0; h < heads; ++h) dots[h] += by_column[d * heads + h] * number;
      score.magnitude += column_magnitudes[d] * std::abs(number);
    }
    for (std::size_t h = 0; h < heads; ++h) score.value += row.weights[h] * std::max(dots[h], 0.0);
  }
  return scores;
}

}  // namespace

SelectionVerdict check_selection_row(const SelectionRow& row, DType dtype) {
  const std::int64_t count = std::min<std::int64_t>(row.keys, std::ssize(row.picks));
  std::vector<bool> picked(row.keys);
  for (std::int64_t i = 0; i < std::ssize(row.picks); ++i) {
    const std::int32_t pick = row.picks[i];
    const bool ascends = pick > (i == 0 ? -1 : row.picks[i - 1]) && pick < row.keys;
    if (i < count ? !ascends : pick != -1) {
      return {0, fmt::format("pick {} is {}, expected {} ascending positions below {}, then -1", i,
                             pick, count, row.keys)};
    }
    if (i < count) picked[pick] = true;
  }
  if (count == row.keys) return {};

  const std::vector<Score> scores = exact_scores(row);
  Score worst_pick{std::numeric_limits<double>::infinity()};
  Score best_other{-std::numeric_limits<double>::infinity()};
  for (std::int64_t position = 0; position < row.keys; ++position) {
    const Score& score = scores[position];
    if (picked[position] && score.value < worst_pick.value) worst_pick = score;
    if (!picked[position] && score.value > best_other.value) best_other = score;
  }
  const double relative_error = dtype == DType::kFloat8E4M3 ? 0x1p-9 : 1e-5;
  const double share = std::max(best_other.value - worst_pick.value, 0.0) /
                       (relative_error * (worst_pick.magnitude + best_other.magnitude));
  if (share <= 1) return {share, {}};
  return {share, fmt::format("a key that scores {} was picked over one that scores {}",
                             worst_pick.value, best_other.value)};
}

}  // namespace sparsetile::cli
