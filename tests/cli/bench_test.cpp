// The benchmark's figures mean something only if its inputs, limits and check are right.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "bench/attention_check.h"
#include "bench/picks.h"
#include "bench/random.h"
#include "bench/workload.h"

namespace sparsetile::cli {
namespace {

using ::testing::HasSubstr;

TEST(RandomStream, IsStandardNormalAndTheSameInAnyPieces) {
  std::vector<float> whole(200000);
  RandomStream(1).normal(DType::kFloat32, 0, std::ssize(whole), whole.data());
  const auto moment = [&](int power) {
    double sum = 0;
    for (const float value : whole) sum += std::pow(value, power);
    return sum / std::ssize(whole);
  };
  EXPECT_NEAR(moment(1), 0, 0.01);
  EXPECT_NEAR(moment(2), 1, 0.015);
  EXPECT_NEAR(moment(4), 3, 0.1);

  std::vector<float> piece(14);
  RandomStream(1).normal(DType::kFloat32, 5, std::ssize(piece), piece.data());
  EXPECT_TRUE(std::equal(piece.begin(), piece.end(), whole.begin() + 5));
}

TEST(Picks, AreDistinctVisibleKeysAndThenPadding) {
  const PickShape shape{.queries = 60, .keys = 64, .picks = 32};
  for (const double common_variance : {0.0, 0.9}) {
    const std::vector<std::int32_t> lists = make_picks(shape, common_variance, 1);
    for (int query = 0; query < shape.queries; ++query) {
      const std::span list = std::span(lists).subspan(query * shape.picks, shape.picks);
      const int count = std::min(32, query + 5);
      const std::set picked(list.begin(), list.begin() + count);
      EXPECT_EQ(picked.size(), count);
      EXPECT_GE(*picked.begin(), 0);
      EXPECT_LT(*picked.rbegin(), query + 5);
      EXPECT_EQ(std::ranges::count(list, -1), shape.picks - count);
    }
  }
}

TEST(Picks, OfNeighboursOverlapAsTheScoresDo) {
  const auto overlap = [](double common_variance) {
    const std::vector<std::int32_t> lists = make_picks({2, 32768, 2048}, common_variance, 1);
    EXPECT_FALSE(std::is_sorted(lists.begin(), lists.begin() + 2048));
    return (4096 - std::ssize(std::set(lists.begin(), lists.end()))) / 2048.0;
  };
  EXPECT_NEAR(overlap(0), 2048.0 / 32768, 0.02);
  EXPECT_NEAR(overlap(0.9), 0.66, 0.04);
}

TEST(AttentionCheck, AcceptsRoundingAndNothingMore) {
  // Scores 0 and ln 3 weigh the two values by 1/4 and 3/4.
  const AttentionRow right{.query = {0, 0, 0, 2 * std::log(3.0F)},
                           .keys = {4, 8, 0, 0, 8, 0, 0, 1},
                           .out = {7, 2},
                           .lse = std::log(4.0F)};
  EXPECT_EQ(check_attention_row(right, DType::kFloat32).failure, "");
  AttentionRow row = right;
  row.out[1] = 2.01;
  EXPECT_EQ(check_attention_row(row, DType::kBFloat16).failure, "");
  EXPECT_THAT(check_attention_row(row, DType::kFloat32).failure, HasSubstr("out[1] is 2.01"));
  row.out[1] = 2.1;
  EXPECT_THAT(check_attention_row(row, DType::kBFloat16).failure, HasSubstr("out[1] is 2.1"));
  row = right;
  row.lse = 2;  // In base 2.
  EXPECT_THAT(check_attention_row(row, DType::kBFloat16).failure, HasSubstr("lse is 2"));
}

std::unique_ptr<Workload> make_case(const std::string& name, const Overrides& overrides) {
  const std::vector<Case> cases = prefill_cases();
  return std::ranges::find(cases, name, &Case::name)->make({}, Size::kFull, overrides);
}

TEST(Prefill, FailsItsCheckUntilItHasRun) {
  Overrides small;
  small.keys = 40;
  const auto workload = make_case("prefill-main", small);
  workload->poison_results();
  EXPECT_THAT(workload->check().failure, HasSubstr("query 0, head 0"));
  workload->run(nullptr);
  EXPECT_EQ(workload->check().failure, "");
}

TEST(Prefill, NamesTheLimitThatBinds) {
  const CardRates h100 = rates_of("NVIDIA H100 80GB HBM3").value();
  const Limit main = make_case("prefill-main", {})->limit(h100);
  EXPECT_EQ(main.bound, "masked dense");
  EXPECT_NEAR(main.seconds, 367e-6, 1e-6);

  Overrides few;
  few.queries = 8;
  const double pairs = 8 * 2048;
  const Limit gather = make_case("prefill-h16", few)->limit(h100);
  EXPECT_EQ(gather.bound, "gather");
  EXPECT_DOUBLE_EQ(gather.seconds, pairs * 1152 / 7.5e12);
  const Limit matmul = make_case("prefill-h64", few)->limit(h100);
  EXPECT_EQ(matmul.bound, "tensor cores");
  EXPECT_DOUBLE_EQ(matmul.seconds, pairs * 2176 * 64 / 795e12);

  EXPECT_FALSE(rates_of("NVIDIA H200"));
}

}  // namespace
}  // namespace sparsetile::cli
