#pragma once

// Seeded calls of reduce_rows.

#include <gtest/gtest.h>
#include <cmath>
#include <optional>

#include "sparsetile/reduce_rows.h"
#include "support/array.h"
#include "support/stream.h"

namespace sparsetile::test {

struct Sizes {
  std::int64_t rows;
  std::int64_t tokens;
  std::int64_t sources;
  std::int64_t hidden;
};

/// A call with random values. Rows that no token names hold NaN, as do absent sources' weights.
struct RowsCall {
  RowsCall(const Sizes& sizes, DType dtype, bool aligned, Random& random) : sizes(sizes) {
    const auto layout = [&] { return aligned ? aligned_layout(random) : input_layout(random); };
    const Dims lists{sizes.tokens, sizes.sources};
    const Dims results{sizes.tokens, sizes.hidden};
    rows = Array(dtype, {sizes.rows, sizes.hidden}, layout());
    sources = Array(random.pick({DType::kInt32, DType::kInt64}), lists, result_layout(random));
    out = Array(dtype, results, aligned ? Layout::kPadded : result_layout(random),
                Array::Role::kResult);
    if (random.one_in(2)) {
      weights.emplace(random.pick({DType::kFloat32, dtype}), lists, result_layout(random));
    }
    if (random.one_in(2)) bias.emplace(dtype, results, layout()).fill_normal(random);
    if (random.one_in(2)) max_sms = random.pick({1, 1, 1000});
    const std::int64_t absent_in_8 = random.pick({0, 2, 7});
    for (std::int64_t i = 0; i < sources.size(); ++i) {
      if (sizes.rows == 0 || random.between(1, 8) <= absent_in_8) {
        sources.set_integer(i, random.pick<std::int64_t>({-1, -1, -7, sizes.rows, 1LL << 32}));
        continue;
      }
      const std::int64_t row = random.between(0, sizes.rows - 1);
      sources.set_integer(i, row);
      rows.set_normal_row(row, Random(row));
      if (weights) weights->set(i, random.normal());
    }
  }

  moe::ReduceRowsOptions options(Device device) {
    moe::ReduceRowsOptions options{.max_sms = max_sms};
    if (weights) options.weights = weights->on(device);
    if (bias) options.bias = bias->on(device);
    return options;
  }

  void run(Device device) {
    moe::reduce_rows(rows.on(device), sources.on(device), out.on(device), options(device),
                     {thread_stream});
    out.fetch();
  }

  /// The bits are those of the definition, and those lie near the float64 sum.
  void expect_exact() const {
    Array expected(out.dtype(), out.shape(), Layout::kContiguous);
    for (std::int64_t token = 0; token < sizes.tokens; ++token) {
      std::vector<float> sums = bias ? bias->row(token) : std::vector<float>(sizes.hidden);
      std::vector<double> wide(sums.begin(), sums.end());
      for (std::int64_t i = token * sizes.sources; i < (token + 1) * sizes.sources; ++i) {
        const std::int64_t source = sources.get_integer(i);
        if (source < 0 || source >= sizes.rows) continue;
        const float weight = weights ? weights->get(i) : 1;
        const std::vector<float> row = rows.row(source);
        for (std::int64_t column = 0; column < sizes.hidden; ++column) {
          sums[column] = std::fma(weight, row[column], sums[column]);
          wide[column] += double{weight} * row[column];
        }
      }
      expected.set_row(token, sums);
      const std::vector<float> got = out.row(token);
      for (std::int64_t column = 0; column < sizes.hidden; ++column) {
        if (std::abs(got[column] - wide[column]) <= 0x1p-8 * std::abs(wide[column]) + 1e-4)
          continue;
        FAIL() << "token " << token << ", column " << column << " is " << got[column];
      }
    }
    EXPECT_TRUE(out.bytes() == expected.bytes());
    EXPECT_TRUE(out.is_poison_outside());
  }

  Sizes sizes;
  Array rows;
  Array sources;
  std::optional<Array> weights;
  std::optional<Array> bias;
  std::optional<std::int64_t> max_sms;
  Array out;
};

inline Sizes random_sizes(bool aligned, Random& random) {
  const std::int64_t hidden =
      aligned ? random.pick({8, 72, 1024, 1800, 2880, 7168}) : random.pick({1, 7, 100, 513, 1101});
  return {random.between(1, 20), random.between(1, 1 + 30000 / (hidden + 400)),
          random.pick({1, 2, 8, 8, 31, 32, 70}), hidden};
}

}  // namespace sparsetile::test
