#include "attention/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/tensor.h"
#include "sparsetile/error.h"

namespace sparsetile::attn {
namespace {

constexpr gpu::DeviceFacts kH100{90, 132, 232448};

/// Plans look at addresses, and never at what lies there.
Tensor pretend(DType dtype, const Dims& shape, std::uintptr_t address = std::uintptr_t{1} << 40) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return Tensor::contiguous(reinterpret_cast<void*>(address), dtype, shape, {DeviceType::kCuda, 0});
}

struct Sizes {
  std::int64_t batch = 2;
  std::int64_t tokens = 8192;
  std::int64_t kv_heads = 8;
  std::int64_t group_heads = 4;
  std::int64_t head_dim = 128;
  std::int64_t value_dim = 128;
};

Problem dense_problem(const Sizes& s) {
  const std::int64_t heads = s.kv_heads * s.group_heads;
  Problem problem;
  problem.q = pretend(DType::kBFloat16, {s.batch, s.tokens, heads, s.head_dim});
  problem.k = pretend(DType::kBFloat16, {s.batch, s.tokens, s.kv_heads, s.head_dim});
  problem.v = pretend(DType::kBFloat16, {s.batch, s.tokens, s.kv_heads, s.value_dim});
  problem.out = pretend(DType::kBFloat16, {s.batch, s.tokens, heads, s.value_dim});
  problem.lse = pretend(DType::kFloat32, {s.batch, s.tokens, heads});
  problem.batch = {s.batch, s.tokens, s.tokens};
  return problem;
}

/// Whether the kernel can run these tiles: widths that wgmma has, whole slabs, and barriers enough.
bool runnable(const Tiles& t) {
  const bool widths = t.depth % 16 == 0 && t.width % 64 == 0 && t.width <= 256 &&
                      (t.keys == 64 || t.keys == 128 || t.keys == 32);
  const auto [fewest, most] = std::minmax({t.query_stages, t.key_stages, t.value_stages});
  const bool stages = fewest >= 1 && most <= kMaxStages;
  const bool swizzle_aligned = (t.keys_at() | t.key_bytes() | t.value_bytes()) % 1024 == 0;
  const bool staging_is_free = !t.stages_in_queries || t.query_stages == 1;
  return widths && stages && swizzle_aligned && staging_is_free;
}

/// From the sizes alone: queries, both rings, 64 staged columns of each row, and the barriers.
int bytes_needed(const Tiles& t) {
  const int depth = (t.depth + 63) / 64 * 64;
  const int elements = t.query_stages * t.rows * depth +
                       t.keys * (t.key_stages * depth + t.value_stages * t.width) +
                       (t.stages_in_queries ? 0 : t.rows * 64);
  return 2 * elements + static_cast<int>(sizeof(Control));
}

TEST(AttentionPlan, EveryPairOfHeadSizesFitsEveryCard) {
  for (const int card : gpu::kArchitectures) {
    for (int head_dim = 1; head_dim <= kMaxHeadDim; ++head_dim) {
      for (int value_dim = 1; value_dim <= kMaxHeadDim; ++value_dim) {
        const Tiles tiles =
            plan_tiles({.head_dim = head_dim, .value_dim = value_dim, .architecture = card});
        const bool right = runnable(tiles) && tiles.depth >= head_dim &&
                           tiles.depth < head_dim + 32 &&
                           tiles.shared_bytes() == bytes_needed(tiles) &&
                           tiles.shared_bytes() <= gpu::shared_bytes_of(card);
        ASSERT_TRUE(right) << head_dim << " and " << value_dim << " on sm_" << card;
        const Tiles rotating = plan_tiles(
            {.head_dim = head_dim, .value_dim = value_dim, .rotated = true, .architecture = card});
        ASSERT_LE(rotating.shared_bytes(), gpu::shared_bytes_of(card));
      }
    }
  }
}

TEST(AttentionPlan, PartsCoverEachColumnOfTheValuesOnce) {
  for (int value_dim = 1; value_dim <= kMaxHeadDim; ++value_dim) {
    const Plan plan = make_plan(dense_problem({.value_dim = value_dim}), kH100);
    std::vector<int> writers(value_dim);
    for (int part = 0; part < plan.parts; ++part) {
      const int first = part * plan.tiles.width;
      ASSERT_LT(first, value_dim) << "a part has no column";
      for (int column = first; column < std::min(first + plan.tiles.width, value_dim); ++column) {
        ++writers[column];
      }
    }
    ASSERT_EQ(writers, std::vector<int>(value_dim, 1)) << value_dim;
  }
}

TEST(AttentionPlan, TunedSizesLoadAheadOfTheirProducts) {
  for (const auto& [head_dim, value_dim] :
       {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
    for (const int card : gpu::kArchitectures) {
      const Tiles tiles =
          plan_tiles({.head_dim = head_dim, .value_dim = value_dim, .architecture = card});
      EXPECT_EQ(tiles.depth, head_dim);
      EXPECT_EQ(tiles.width, value_dim);
      EXPECT_GE(std::min(tiles.key_stages, tiles.value_stages), 2) << head_dim << " on sm_" << card;
    }
  }
}

TEST(AttentionPlan, LengthsAndCountsCompileNothing) {
  const Plan large = make_plan(dense_problem({}), kH100);
  const Plan small = make_plan(dense_problem({1, 1, 1, 3}), kH100);
  EXPECT_EQ(attend_kernel(large.variant), attend_kernel(small.variant));
}

TEST(AttentionPlan, RowsThatTheCopyEngineCannotAddressGoThroughRegisters) {
  const auto loaders = [](const Problem& problem) {
    const Variant variant = make_plan(problem, kH100).variant;
    return std::pair{variant.aligned_queries, variant.aligned_keys};
  };
  Problem problem = dense_problem({});
  EXPECT_EQ(loaders(problem), std::pair(true, true));
  problem.q = pretend(DType::kBFloat16, problem.q.shape, (std::uintptr_t{1} << 40) + 2);
  EXPECT_EQ(loaders(problem), std::pair(false, true));
  EXPECT_EQ(loaders(dense_problem({.head_dim = 100})), std::pair(false, false));

  problem = dense_problem({});
  problem.v.strides[0] = (std::int64_t{1} << 36) + 8;
  EXPECT_EQ(loaders(problem), std::pair(false, false)) << "32 bits cannot count the map's places";
}

TEST(AttentionPlan, ScratchFollowsTheQueriesAlone) {
  const std::size_t bytes = make_plan(dense_problem({}), kH100).workspace_bytes;
  EXPECT_LT(bytes, 512U << 10);
  EXPECT_LE(make_plan(dense_problem({.tokens = 81920}), kH100).workspace_bytes, 10 * bytes);
}

/// One new token for each of `batch` sequences.
Problem decode_problem(std::int64_t batch, std::int64_t page_size, std::int64_t columns) {
  Problem problem = dense_problem({.batch = batch, .tokens = 1});
  problem.k = problem.v = pretend(DType::kBFloat16, {1000, page_size, 8, 128});
  problem.block_table = pretend(DType::kInt32, {batch, columns});
  problem.batch.kv_lengths = pretend(DType::kInt32, {batch});
  problem.batch.keys = columns * page_size;
  return problem;
}

TEST(AttentionPlan, NoBoxCrossesTheEndOfAPage) {
  const auto box = [](std::int64_t page_size, std::int64_t columns) {
    const Plan plan = make_plan(decode_problem(1, page_size, columns), kH100);
    return plan.variant.aligned_keys ? plan.box_keys : 0;
  };
  EXPECT_EQ(box(16, 9), 16);
  EXPECT_EQ(box(24, 9), 8);
  EXPECT_EQ(box(512, 9), 128);
  EXPECT_EQ(box(4, 9), 0);
  EXPECT_EQ(box(1001, 9), 0);
  EXPECT_EQ(box(1001, 1), 128);
}

TEST(AttentionPlan, PacksWholeRunsOfAGroupIntoTheRows) {
  for (int group = 1; group <= 300; ++group) {
    const Packing packed = make_plan(dense_problem({.group_heads = group}), kH100).packed;
    ASSERT_TRUE(group % packed.heads == 0 && (group > 128 || packed.heads == group)) << group;
    ASSERT_EQ(packed.queries, 128 / packed.heads);
    for (int row = 0; row <= 128; ++row) ASSERT_EQ(packed.query(row), row / packed.heads);
  }
}

TEST(AttentionPlan, ScratchForSplitsIsBoundedHoweverWideTheTable) {
  Problem problem = decode_problem(256, 16, 4096);
  const Plan plan = make_plan(problem, kH100);
  EXPECT_GT(plan.join.blocks, 0);
  EXPECT_LT(plan.workspace_bytes, 4U << 20);
  EXPECT_EQ(make_plan(decode_problem(256, 16, 1 << 24), kH100).workspace_bytes,
            plan.workspace_bytes);
  problem.batch_invariant = true;
  EXPECT_EQ(make_plan(problem, kH100).join.blocks, 0);
}

TEST(AttentionPlan, FewTilesNeedNoScheduler) {
  const auto jobs = [](const Problem& problem) { return make_plan(problem, kH100).one_round.jobs; };
  EXPECT_EQ(jobs(decode_problem(1, 16, 2048)), 132);
  EXPECT_EQ(jobs(decode_problem(8, 16, 256)), 132);
  EXPECT_EQ(jobs(decode_problem(8, 16, 2048)), 0) << "long uneven sequences need several rounds";
  EXPECT_EQ(jobs(decode_problem(16, 16, 8)), 128) << "nothing is split";
  EXPECT_EQ(jobs(decode_problem(17, 16, 8)), 0);
  EXPECT_FALSE(make_plan(decode_problem(1, 16, 2048), kH100).attend.starts_early);
}

TEST(AttentionPlan, NoCardTakesMoreScratchThanHopper) {
  std::vector problems{decode_problem(1, 16, 2048), decode_problem(64, 16, 256),
                       decode_problem(3, 16, 20)};
  for (const std::int64_t head_dim : {64, 128, 256, 576}) {
    for (const std::int64_t tokens : {1, 300, 8192}) {
      problems.push_back(dense_problem({1, tokens, 1, 128, head_dim, head_dim}));
      problems.push_back(dense_problem({1, tokens, 2, 1, head_dim, head_dim}));
    }
  }
  for (const Problem& problem : problems) {
    for (const int card : gpu::kArchitectures) {
      const Plan plan = make_plan(problem, {card, 132, gpu::shared_bytes_of(card)});
      EXPECT_LE(plan.workspace_bytes, make_plan(problem, kH100).workspace_bytes);
      EXPECT_EQ(plan.variant.aligned_keys, card == gpu::kHopper);
    }
  }
}

TEST(AttentionPlan, RefusesWhatTheGpuCannotRun) {
  Problem problem = dense_problem({});
  problem.q.dtype = DType::kFloat32;
  EXPECT_THROW(make_plan(problem, kH100), Unsupported);
  EXPECT_THROW(make_plan(dense_problem({.batch = 1 << 20}), kH100), Unsupported);
}

}  // namespace
}  // namespace sparsetile::attn
