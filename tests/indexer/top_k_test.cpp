// top_k against a stable sort.

#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "core/tensor.h"
#include "indexer/call.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

using Float = std::numeric_limits<float>;

class TopK : public BackendTest {
 protected:
  static void expect_right(std::int64_t columns, std::int64_t k,
                           const std::function<float(std::int64_t)>& score) {
    std::vector<float> values(columns);
    for (std::int64_t column = 0; column < columns; ++column) values[column] = score(column);
    Array scores(DType::kFloat32, {columns}, Layout::kContiguous);
    scores.set_row(0, values);
    Array picks = unwritten_picks({k});
    run_top_k(scores.on(device()), {}, picks);
    EXPECT_TRUE(are_top_k(picks, scores)) << "top " << k << " of " << columns;
  }

  static float random_score(Random& random, int kind) {
    if (kind == 0) return random.normal();
    if (kind == 1) return std::round(random.normal() * 3);
    if (kind == 2) return random.one_in(50) ? random.normal() : -kInfinity;
    if (kind == 3) return -std::exp(random.normal() * 20);
    return random.pick({kNaN, -kNaN, kInfinity, -kInfinity, 0.0F, -0.0F, Float::lowest(),
                        Float::max(), Float::denorm_min(), -Float::denorm_min(), random.normal()});
  }

  static void expect_random_call_right(std::uint64_t seed) {
    Random random(seed);
    std::vector<std::int64_t> shape(random.between(0, 3));
    for (std::int64_t& extent : shape) extent = random.between(1, 2);
    const Dims rows(shape);
    const std::int64_t columns = random.between(0, random.pick({40, 3000, 20000}));
    shape.push_back(columns);
    Array scores(random.pick({DType::kFloat32, DType::kFloat32, DType::kBFloat16, DType::kFloat16}),
                 Dims(shape), random.one_in(2) ? Layout::kContiguous : input_layout(random));
    const auto kind = static_cast<int>(seed % 5);
    for (std::int64_t i = 0; i < scores.size(); ++i) scores.set(i, random_score(random, kind));

    Array starts;
    Array ends;
    TopKOptions options;
    if (rows.rank() > 0 && random.one_in(2)) {
      starts = Array(DType::kInt64, rows, input_layout(random));
      ends = Array(DType::kInt32, rows, input_layout(random));
      for (std::int64_t row = 0; row < starts.size(); ++row) {
        starts.set_integer(row, random.between(-columns / 4 - 1, columns / 2));
        ends.set_integer(row, random.between(columns / 3, columns + columns / 4 + 1));
      }
      options = {starts.on(device()), ends.on(device())};
    }
    shape.back() = random.pick<std::int64_t>({1, 100, 2049, random.between(1, columns + 1)});
    Array picks = unwritten_picks(Dims(shape), result_layout(random));
    run_top_k(scores.on(device()), options, picks);
    EXPECT_TRUE(are_top_k(picks, scores, starts, ends))
        << "seed " << seed << ": top " << shape.back() << " of " << to_string(scores.shape());
  }
};

TEST_P(TopK, RandomCalls) {
  for (int seed = 0; seed < seeds(15, 300); ++seed) expect_random_call_right(seed);
}

TEST_P(TopK, ScoresThatDifferInTheirLastBits) {
  std::vector<int> order(32768);
  std::iota(order.begin(), order.end(), 0);
  Random(1).shuffle(order);
  expect_right(32768, 2048, [&](std::int64_t i) { return 1 + order[i] * 0x1p-23F; });
}

TEST_P(TopK, TiesGoToTheLowerPosition) {
  expect_right(20000, 2048, [](std::int64_t i) { return i % 3 == 0 ? -0.0F : 0.0F; });
  expect_right(20000, 2048, [](std::int64_t i) { return i % 9 == 0 ? 1.0F : -1.0F / (i + 1); });
}

TEST_P(TopK, TheCutFallsAmongAFewTies) {
  for (const std::int64_t ties : {2, 31, 32, 33}) {
    expect_right(6000, 20 * ties + 1,
                 [=](std::int64_t i) { return static_cast<float>(i * 7919 % 6000 / ties); });
  }
}

TEST_P(TopK, NaNAndMinusInfinityAreNeverPicked) {
  expect_right(20000, 100, [](std::int64_t i) { return i % 2 == 0 ? kNaN : -kInfinity; });
  expect_right(20000, 100, [](std::int64_t i) { return i % 400 == 7 ? Float::lowest() : kNaN; });
}

TEST_P(TopK, OrderedRows) {
  expect_right(40000, 2048, [](std::int64_t i) { return static_cast<float>(i); });
  expect_right(40000, 2048, [](std::int64_t i) { return static_cast<float>(-i); });
}

// Some of these make an evenly spread sample far too high, and others far too low.
TEST_P(TopK, PeriodicRows) {
  Random random(2);
  for (const std::int64_t phase : {0, 4}) {
    for (const float bias : {-9.0F, 9.0F}) {
      expect_right(16384, 2048,
                   [&](std::int64_t i) { return random.normal() + (i / 8 % 8 == phase) * bias; });
    }
  }
}

TEST_P(TopK, LongRows) {
  Random random(3);
  const auto normal = [&](std::int64_t /*column*/) { return random.normal(); };
  expect_right(300000, 2048, normal);
  expect_right(70000, 65536, normal);
  // The blocks that share this row overflow their joint list.
  expect_right(100000, 2048, [](std::int64_t i) { return i % 8 == 0 ? 1.0F : -kInfinity; });
  if (seeds(0, 1) == 0) return;
  expect_right(1 << 22, 2048, normal);
  expect_right(1 << 22, 65536, [&](std::int64_t /*column*/) { return random_score(random, 1); });
}

SPARSETILE_TEST_ON(TopK, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
