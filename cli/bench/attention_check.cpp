#include "bench/attention_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "bench/random.h"
#include "cpu/threads.h"

namespace sparsetile::cli {
namespace {

constexpr int kCheckedRows = 32;
constexpr std::uint64_t kSampleSeed = 4;
constexpr int kFloat64Digits = 53;
constexpr double kFloat32Tolerance = 1e-5;
constexpr double kLseTolerance = 1e-3;

struct State {
  std::vector<double> out;
  double lse = 0;
};

int significant_bits(DType dtype) {
  return dtype == DType::kBFloat16 ? 8 : dtype == DType::kFloat16 ? 11 : 24;
}

double round_to_bits(double value, int bits) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits);
}

std::vector<double> dot_products(const AttentionRow& row) {
  const std::size_t dim = row.query.size();
  std::vector<double> products(row.keys.size() / dim);
  for (std::size_t key = 0; key < products.size(); ++key) {
    for (std::size_t i = 0; i < dim; ++i) {
      products[key] += static_cast<double>(row.query[i]) * row.keys[key * dim + i];
    }
  }
  return products;
}

/// The plain formula, with scores, probabilities and the result rounded to `bits` bits.
State attend(const AttentionRow& row, std::vector<double> scores, int bits) {
  const std::size_t dim = row.query.size();
  for (double& score : scores) score = round_to_bits(score, bits) / std::sqrt(dim);
  const double largest = std::ranges::max(scores);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - largest);

  const std::vector<float>& values = row.values.empty() ? row.keys : row.values;
  const std::size_t pitch = values.size() / scores.size();
  State state{std::vector<double>(row.out.size()), largest + std::log(sum)};
  for (std::size_t key = 0; key < scores.size(); ++key) {
    const double weight = round_to_bits(std::exp(scores[key] - state.lse), bits);
    for (std::size_t i = 0; i < state.out.size(); ++i) {
      state.out[i] += weight * values[key * pitch + i];
    }
  }
  for (double& value : state.out) value = round_to_bits(value, bits);
  return state;
}

/// Twice the plain formula's error in the type, plus one ulp of the largest value.
double allowed_error(const State& exact, const State& plain, DType dtype) {
  double largest = 0;
  double plain_error = 0;
  for (std::size_t i = 0; i < exact.out.size(); ++i) {
    largest = std::max(largest, std::abs(exact.out[i]));
    plain_error = std::max(plain_error, std::abs(plain.out[i] - exact.out[i]));
  }
  const double ulp = std::ldexp(2.0, std::ilogb(largest) - significant_bits(dtype));
  return 2 * plain_error + (dtype == DType::kFloat32 ? kFloat32Tolerance * largest : ulp);
}

}  // namespace

RowVerdict check_attention_row(const AttentionRow& row, DType dtype) {
  const std::vector<double> products = dot_products(row);
  const State exact = attend(row, products, kFloat64Digits);
  const double allowed =
      allowed_error(exact, attend(row, products, significant_bits(dtype)), dtype);

  // The comparisons are written so that NaN fails them.
  double worst = 0;
  for (std::size_t i = 0; i < row.out.size(); ++i) {
    const double share = std::abs(row.out[i] - exact.out[i]) / allowed;
    if (!(share <= 1)) {
      return {share, fmt::format("out[{}] is {:.6g}, expected {:.6g} within {:.2g}", i, row.out[i],
                                 exact.out[i], allowed)};
    }
    worst = std::max(worst, share);
  }
  if (!(std::abs(row.lse - exact.lse) <= kLseTolerance * std::max(1.0, std::abs(exact.lse)))) {
    return {worst, fmt::format("lse is {:.6g}, expected {:.6g}", row.lse, exact.lse)};
  }
  return {worst, {}};
}

SpotCheck check_attention_rows(std::int64_t queries, std::int64_t heads, DType dtype,
                               const std::function<AttentionRow(std::int64_t row)>& read_row) {
  const auto sampled_row = [rows = queries * heads](std::int64_t sample) -> std::int64_t {
    return sample < 2 ? sample * (rows - 1) : RandomStream(kSampleSeed).bits(sample) % rows;
  };
  std::vector<RowVerdict> verdicts(kCheckedRows);
  cpu::parallel_for(kCheckedRows, cpu::thread_count(), [&](std::int64_t sample, int /*worker*/) {
    verdicts[sample] = check_attention_row(read_row(sampled_row(sample)), dtype);
  });
  SpotCheck check{kCheckedRows, 0, {}};
  for (int sample = 0; sample < kCheckedRows && check.failure.empty(); ++sample) {
    check.worst_share = std::max(check.worst_share, verdicts[sample].share);
    if (verdicts[sample].failure.empty()) continue;
    const std::int64_t row = sampled_row(sample);
    check.failure =
        fmt::format("query {}, head {}: {}", row / heads, row % heads, verdicts[sample].failure);
  }
  return check;
}

}  // namespace sparsetile::cli
