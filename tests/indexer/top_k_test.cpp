// top_k against a stable sort.

#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "core/tensor.h"
#include "indexer/call.h"
#include "indexer/random_cases.h"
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
};

TEST_P(TopK, RandomCalls) {
  for (int seed = 0; seed < seeds(15, 300); ++seed) {
    TopKCall call(seed);
    call.run(device());
    EXPECT_TRUE(are_top_k(call.picks, call.scores, call.starts, call.ends))
        << "seed " << seed << ": top " << call.picks.width() << " of "
        << to_string(call.scores.shape());
  }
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
    expect_right(6000, 20 * ties + 1, [=](std::int64_t i) {
      return static_cast<float>(i * 7919 % 6000 - i * 7919 % 6000 % ties);
    });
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

TEST_P(TopK, UnevenRowsShareTheBlocks) {
  constexpr std::int64_t kColumns = 100000;
  Random random(4);
  Array scores(DType::kFloat32, {3, kColumns}, Layout::kContiguous);
  scores.fill_normal(random);
  const std::vector<std::int64_t> calls[] = {
      {kColumns, 70000, 9000}, {0, kColumns, 300}, {300, 9000, 0}};
  for (const std::vector<std::int64_t>& lengths : calls) {
    Array ends(DType::kInt32, {3}, Layout::kContiguous);
    for (std::int64_t row = 0; row < 3; ++row) ends.set_integer(row, lengths[row]);
    Array picks = unwritten_picks({3, 2048});
    run_top_k(scores.on(device()), {.ends = ends.on(device())}, picks);
    EXPECT_TRUE(are_top_k(picks, scores, {}, ends)) << "first of " << lengths[0];
  }
}

SPARSETILE_TEST_ON(TopK, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
