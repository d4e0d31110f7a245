// Calls that take each of the GPU's schedules. Sizes follow the multiprocessors, and each test
// checks that its plan is the one meant. The host model runs them apart, on a larger card.

#include <array>
#include <set>

#include "mla/planned.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

using enum Addressing;
using enum PageFormat;

class MlaSchedules : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    if (processors() <= mla::kJoinShapes[1].parts) GTEST_SKIP() << "too few multiprocessors";
  }

  static int wide_rows() { return mla::wide_rows(gpu::device_facts(0)); }

  /// Scales are not powers of two, and some indices, table entries and lengths are out of range.
  static PagedCase case_of(PageFormat format, int heads, Addressing addressing, std::int64_t batch,
                           std::int64_t tiles) {
    PagedCase spec =
        plain_paged_case({DType::kBFloat16, 576, 512, heads, true, format}, addressing);
    spec.queries.batch = batch;
    spec.queries.sink_dtype = DType::kFloat32;
    spec.source.tokens = spec.source.picks = tiles * mla::kTileKeys - 5;
    spec.source.any_scale = true;
    spec.source.bad_values = addressing != kDense;
    return spec;
  }

  static void expect_split(const PagedCase& spec, bool many_parts) {
    const mla::Plan plan = plan_of(spec, gpu::device_facts(0));
    ASSERT_TRUE(plan.splitting) << to_string(spec);
    EXPECT_EQ(plan.splitting->join_shape == mla::kJoinShapeCount - 1, many_parts)
        << to_string(spec);
    EXPECT_EQ(plan.splitting->starts_at.has_value(), spec.source.addressing == kDense);
    EXPECT_TRUE(is_right(spec, device()));
  }
};

TEST_P(MlaSchedules, OneListInManyParts) {
  for (const Addressing addressing : {kSlots, kDense}) {
    expect_split(case_of(kFp8V32, 12, addressing, 1, 14), true);
  }
  expect_split(case_of(kPlain, wide_rows() * 5 / 8, kTable, 1 + processors() / 10, 14), true);
}

TEST_P(MlaSchedules, OneQueryWithManyHeadsIsSplitInNarrowTiles) {
  const auto expect_narrow = [&](const PagedCase& spec) {
    const mla::Plan plan = plan_of(spec, gpu::device_facts(0));
    EXPECT_TRUE(!plan.pass.wide && plan.splitting) << to_string(spec);
    EXPECT_TRUE(is_right(spec, device()));
  };
  // The host model's card has room for only three tiles of heads.
  expect_narrow(case_of(kFp8V32, processors() < 64 ? 48 : 128, kDense, 1, 8));
  expect_narrow(case_of(kPlain, 40, kDense, 1, 8));
  PagedCase spec = case_of(kFp8V32, 40, kTable, 1, 6);
  spec.extra = spec.source;
  spec.extra->picks = 70;
  expect_narrow(spec);
  spec.make_ragged({0, 1}, 0);
  expect_narrow(spec);
}

TEST_P(MlaSchedules, EachJoinTakesValuesThatEndInsideItsColumns) {
  for (int shape = 0; shape < mla::kJoinShapeCount; ++shape) {
    PagedCase spec = plain_paged_case({DType::kBFloat16, 96, 64, 16, false}, kSlots);
    spec.queries.batch = std::array{processors() / 2, processors() / 3, std::int64_t{1}}[shape];
    spec.source.tokens = spec.source.picks = 28 * mla::kTileKeys;
    const mla::Plan plan = plan_of(spec, gpu::device_facts(0));
    ASSERT_TRUE(plan.splitting);
    EXPECT_EQ(plan.splitting->join_shape, shape);
    EXPECT_TRUE(is_right(spec, device()));
  }
}

TEST_P(MlaSchedules, DensePagesComeInBoxesOfAnySize) {
  for (const std::int64_t page_size : {16, 96, 256}) {
    for (const int heads : {16, 64}) {
      PagedCase spec = case_of(kPlain, heads, kDense, 2, 5);
      spec.source.pool.page_size = page_size;
      spec.source.bad_values = page_size == 16;
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(MlaSchedules, SpansCutItemsOfTwoHeadBlocks) {
  const std::int64_t teams = processors() / 2;
  expect_split(case_of(kFp8V32, 2 * wide_rows(), kTable, teams + 1, 14), false);
  expect_split(case_of(kPlain, 2 * wide_rows(), kDense, 2 + teams / 4, 14), false);
}

TEST_P(MlaSchedules, SpansCutListsOfAnyLengthFromTwoSources) {
  PagedCase spec = case_of(kPlain, 16, kTable, processors() + 1, 5);
  spec.source.lengths = true;
  spec.extra = spec.source;
  spec.extra->picks = 70;
  expect_split(spec, false);
}

TEST_P(MlaSchedules, UnevenSequencesAreMeasured) {
  PagedCase spec = case_of(kPlain, 16, kDense, 2 + processors() / 4, 14);
  spec.queries.causal = true;
  spec.queries.queries = 3;
  expect_split(spec, false);
  // Rows of padding cost next to nothing, so a span holds many.
  spec.make_ragged({1, 0, 2}, 2 * processors());
  expect_split(spec, false);
}

TEST_P(MlaSchedules, NeighboursShareKeysThroughABlockTable) {
  for (const PageFormat format : {kPlain, kFp8V32}) {
    PagedCase spec = case_of(format, 16, kTable, 1, 2);
    spec.queries.causal = true;
    spec.source.pool.page_size = 16;
    // Each sequence has whole tiles of queries, and one that it has only part of.
    spec.make_ragged({4 * processors() + 1, 9}, 1);
    spec.q_offset = 90;
    ASSERT_TRUE(plan_of(spec, gpu::device_facts(0)).sharing);

    // A list with repeats stays alone. So each row takes its sequence's picks, once each, less some
    // of its own.
    PagedCall call(spec);
    Array& indices = call.sources.front().indices;
    const std::int64_t picks = spec.source.picks;
    for (std::size_t sequence = 0; sequence + 1 < spec.q_starts.size(); ++sequence) {
      std::set<std::int64_t> distinct;
      const std::int64_t first = spec.q_starts[sequence] * picks;
      for (std::int64_t i = 0; i < picks; ++i) distinct.insert(indices.get_integer(first + i));
      const std::vector<std::int64_t> pool(distinct.begin(), distinct.end());
      for (std::int64_t i = first; i < spec.q_starts[sequence + 1] * picks; ++i) {
        const bool kept = i % picks < std::ssize(pool) && i % 7 != 0;
        indices.set_integer(i, kept ? pool[i % picks] : -1);
      }
    }
    call.run(device());
    EXPECT_TRUE(matches_reference(call));
  }
}

SPARSETILE_TEST_ON(MlaSchedules, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
