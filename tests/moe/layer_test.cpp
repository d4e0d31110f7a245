// Layers that work, against one process's.

#include <chrono>
#include <thread>

#include "moe/group_fixture.h"
#include "moe/random_cases.h"

namespace sparsetile::test {
namespace {

using MoeLayer = GroupTest;

TEST_P(MoeLayer, EqualsOneProcessForRandomGroups) {
  for (int seed = 0; seed < seeds(9, 45); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int size = static_cast<int>(random.between(1, seeds(4, 7)));
    moe::GroupOptions options = random_options(random, size, device(), seeds(1, 0) == 1);
    const Layer layer = random_layer(random, size, options);
    auto ranks = make_group(size, options, crossings()[seed % crossings().size()]);
    expect_exact(ranks, layer);
    ASSERT_FALSE(HasFailure());
  }
}

TEST_P(MoeLayer, IsExactOnNodesOfThreeOneAndTwoAndCrossesOnceForEachTokenAndNode) {
  for (const Crossing crossing : crossings()) {
    auto ranks = make_group(6, small_options({0, 0, 0, 1, 2, 2}), crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass pass(rank, {.tokens = {12, 5, 0, 9, 1, 12}, .form = TokenForm::kFp8});
      EXPECT_TRUE(pass.run());
      const moe::Traffic traffic = rank.traffic();
      EXPECT_EQ(traffic.dispatch_payload_bytes, pass.expected_traffic().dispatch_payload_bytes);
      EXPECT_EQ(traffic.combine_payload_bytes, pass.expected_traffic().combine_payload_bytes);
      EXPECT_GT(traffic.dispatch_wire_bytes, traffic.dispatch_payload_bytes);
      // Rank 3 forwards for the five others. A row of 272 bytes takes 288, and a stamp 32.
      if (rank.index() != 3) return;
      const std::int64_t rows =
          crossing == Crossing::kWholeBuffers ? 5 * 12 : traffic.combine_payload_bytes / 272;
      EXPECT_EQ(traffic.combine_wire_bytes, rows * 288 + 5 * 32);
    });
  }
}

TEST_P(MoeLayer, TakesIdleRanksAndOneBusyExpert) {
  auto ranks = make_group(3, small_options({0, 0, 1}));
  expect_exact(ranks, {.tokens = {0, 0, 0}});
  expect_exact(ranks, {.tokens = {12, 12, 12}, .choose = [](std::int64_t) { return 4; }});
  expect_exact(ranks, {.tokens = {7, 0, 3}, .choose = [](std::int64_t any) { return any % 6; }});
  expect_exact(ranks, {.tokens = {2, 1, 3}, .choose = [](std::int64_t) { return -1; }});
}

TEST_P(MoeLayer, SharesLongListsAndWideRowsAmongWarps) {
  // More entries than the warps of a block take in one batch, and fewer tokens than warps.
  moe::GroupOptions many{
      .experts = 33, .hidden = 8, .top_k = 32, .max_tokens = 70, .device = device()};
  auto ranks = make_group(1, many);
  expect_exact(ranks, {.tokens = {70}});
  ranks = make_group(
      2, {.experts = 4, .hidden = 8208, .top_k = 2, .max_tokens = 2, .device = device()});
  expect_exact(ranks, {.tokens = {2, 1}, .form = TokenForm::kFp8});
}

TEST_P(MoeLayer, TurnsManyScalesColumnMajor) {
  // The size of the group decides for the kernel that turns them, so few tokens will do.
  moe::GroupOptions options{.experts = 70,
                            .hidden = 2200,
                            .top_k = 8,
                            .max_tokens = 128,
                            .device = device(),
                            .align = 2,
                            .capacity = 160};
  auto ranks = make_group(2, options);
  const auto uneven = [](std::int64_t any) { return any % 2 == 0 ? 34 : any; };
  expect_exact(ranks, {.tokens = {7, 4}, .form = TokenForm::kFp8, .choose = uneven});
  options.experts = 3;
  options.align = 1;
  options.capacity.reset();
  options.rows_per_expert = 40;
  ranks = make_group(1, options);
  expect_exact(ranks, {.tokens = {5}, .form = TokenForm::kQuantised});
}

TEST_P(MoeLayer, StreamsThroughTinyRingsPastASlowForwarder) {
  for (const Crossing crossing : crossings()) {
    moe::GroupOptions options = small_options({0, 0, 1});
    options.max_tokens = seeds(5, 200);
    options.ring_tokens = crossing == Crossing::kExactSizes ? 1 : 2;
    options.max_sms = 2;
    auto ranks = make_group(3, options, crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      const auto dawdle = [&] {
        if (rank.index() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      };
      const std::int64_t most = options.max_tokens;
      LayerPass pass(rank, {.tokens = {most, most - 2, most}, .identity = true});
      dawdle();
      pass.dispatch();
      dawdle();
      pass.combine();
      rank.check();
      EXPECT_TRUE(pass.got_its_rows());
      EXPECT_TRUE(pass.got_its_sums());
    });
  }
}

TEST_P(MoeLayer, GivesTheSameOrderAndBitsEveryTime) {
  auto ranks = make_group(3, small_options({0, 1, 1}));
  on_each_rank(ranks, [&](moe::Rank& rank) {
    LayerPass pass(rank, {.tokens = {12, 7, 12}});
    for (int i = 0; i < seeds(2, 100); ++i) {
      pass.reseed(1);
      EXPECT_TRUE(pass.run());
    }
  });
}

TEST_P(MoeLayer, KeepsTwoDispatchesInFlightApart) {
  for (const Crossing crossing : crossings()) {
    auto ranks = make_group(3, small_options({0, 1, 1}), crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass first(rank, {.tokens = {12, 3, 8}, .seed = 1, .identity = true});
      LayerPass second(rank, {.tokens = {1, 12, 6}, .seed = 2, .identity = true});
      first.dispatch();
      second.dispatch();
      first.combine();
      second.combine();
      rank.check();
      for (LayerPass* pass : {&first, &second}) {
        EXPECT_TRUE(pass->got_its_rows());
        EXPECT_TRUE(pass->got_its_sums());
      }
    });
  }
}

TEST_P(MoeLayer, TakesWeightsThatComeAfterTheRows) {
  for (const Crossing crossing : crossings()) {
    auto ranks = make_group(2, small_options({0, 1}), crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass pass(rank, {.tokens = {12, 12}, .identity = true});
      LayerPass other(rank,
                      {.tokens = {12, 12}, .seed = 1, .choose = [](std::int64_t) { return 0; }});
      moe::Tokens early = pass.tokens;
      early.weights = other.tokens.weights;
      rank.dispatch(early, pass.got);
      rank.route(pass.tokens.expert_ids, pass.tokens.weights, pass.got.routes);
      pass.combine();
      rank.check();
      EXPECT_TRUE(pass.got_its_sums());
    });
  }
}

SPARSETILE_TEST_ON(MoeLayer, Backend::kCpu, Backend::kGpu);

TEST(MoeGroup, PlacesExpertsInRunsAndNumbersNodesInOrder) {
  const auto ranks = moe::local_group(
      3, {.experts = 8, .hidden = 4, .top_k = 2, .max_tokens = 5, .nodes = {7, -2, 7}, .align = 4});
  EXPECT_EQ(ranks[0].options().placement, (std::vector{0, 0, 0, 1, 1, 1, 2, 2}));
  EXPECT_EQ(ranks[0].options().nodes, (std::vector{1, 0, 1}));
  EXPECT_TRUE(std::ranges::equal(ranks[2].local_experts(), std::vector{6, 7}));
  // 30 entries, of which two experts take one each and pad it to four.
  EXPECT_EQ(ranks[1].capacity(), 36);
}

TEST(MoeGroup, BoundsItsBuffersAtAnyNumberOfRanks) {
  moe::GroupOptions options{.experts = 256,
                            .hidden = 7168,
                            .top_k = 8,
                            .max_tokens = 4096,
                            .device = {DeviceType::kCuda, 0},
                            .capacity = 65536};
  for (const int ranks : {8, 64, 256}) {
    options.nodes.resize(ranks);
    for (int rank = 0; rank < ranks; ++rank) options.nodes[rank] = rank / 8;
    const moe::GroupBytes bytes = moe::group_bytes(ranks, options);
    EXPECT_GT(bytes.buffers, 400 << 20);
    EXPECT_LT(bytes.buffers, 900 << 20);
    EXPECT_GT(bytes.results, std::int64_t{65536} * 7168 * 2);
    EXPECT_LT(bytes.results, std::int64_t{65536} * 7168 * 2 + (120 << 20));
  }
}

}  // namespace
}  // namespace sparsetile::test
