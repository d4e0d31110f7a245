// What the kernels rely on in a plan, at sizes far beyond those that a test can run.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "core/arithmetic.h"
#include "mla/planned.h"

namespace sparsetile::test {
namespace {

using std::int64_t;

/// As likely to be small as large.
int64_t up_to_power(int bits, Random& random) {
  return random.between(1, int64_t{1} << random.between(0, bits));
}

TEST(Divisor, MatchesDivision) {
  constexpr int64_t kEnd = int64_t{1} << 31;
  Random random(1);
  for (int i = 0; i < 20'000 && !HasFailure(); ++i) {
    const int64_t near_power = (int64_t{1} << random.between(0, 31)) + random.between(-1, 1);
    const int64_t value =
        std::clamp<int64_t>(random.pick({near_power, up_to_power(31, random)}), 1, kEnd);
    const auto divisor = device::Divisor::of(value);
    // The error is largest just below the last multiple.
    const int64_t last = (kEnd - 1) / value * value;
    for (const int64_t number : {int64_t{0}, value - 1, last, std::max<int64_t>(last - 1, 0),
                                 kEnd - 1, random.between(0, kEnd - 1)}) {
      EXPECT_EQ(divisor.divide(number), number / value) << number << " / " << value;
      EXPECT_EQ(divisor.remainder(number), number % value) << number << " % " << value;
    }
  }
}

PagedCase draw_case(Random& random) {
  using enum Addressing;
  PagedCase spec;
  Case& queries = spec.queries;
  SourceCase& source = spec.source;
  source.addressing = random.pick({kSlots, kTable, kDense, kTensor});
  source.pool.page_size = random.pick({1, 3, 64, 256});
  source.tokens = up_to_power(20, random) - 1;
  source.picks = random.pick<int64_t>({up_to_power(16, random) - 1, 2048, mla::kMaxPicks});
  queries.groups = source.addressing == kTensor ? random.between(1, 4) : 1;
  queries.group_heads = std::min(up_to_power(8, random), mla::kMaxHeads / queries.groups);
  queries.value_dim = 32 * random.between(1, 16);
  queries.batch = up_to_power(9, random);
  queries.queries = random.one_in(2) ? random.between(1, 5) : up_to_power(13, random);
  queries.batch_invariant = random.one_in(8);
  if (source.addressing != kDense && random.one_in(5)) {
    spec.extra = source;
    spec.extra->picks = up_to_power(16, random);
  }
  if (random.one_in(4)) spec.make_ragged({queries.queries, queries.batch}, 1);
  return spec;
}

template <class Check>
void for_random_plans(const Check& check) {
  for (int seed = 0; seed < 10'000 && !testing::Test::HasFailure(); ++seed) {
    Random random(seed);
    const PagedCase spec = draw_case(random);
    const int architecture = random.pick({80, 86, 89, 90, 90, 90, 100, 120});
    const gpu::DeviceFacts facts{
        architecture,
        random.pick({static_cast<int>(random.between(1, 16)), 78, 92, 108, 114, 132, 148, 188}),
        gpu::shared_bytes_of(architecture)};
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check(spec, plan_of(spec, facts), facts);
  }
}

std::vector<mla::Pass> passes_of(const mla::Plan& plan) {
  if (plan.sharing) return {plan.pass, plan.sharing->pass};
  return {plan.pass};
}

/// The bytes that the kernels use from each offset, as kernels/params.h lays them out.
std::multimap<int64_t, int64_t> regions_of(const mla::Plan& plan) {
  std::multimap<int64_t, int64_t> regions;
  const auto add = [&](std::optional<std::size_t> offset, int64_t count, int64_t element_bytes) {
    if (offset) regions.emplace(*offset, count * element_bytes);
  };
  for (const mla::Pass& pass : passes_of(plan)) {
    add(pass.counters_at, 1, sizeof(mla::WorkCounters));
    add(pass.list_at, pass.tiling.items, 4);
  }
  if (const auto& sharing = plan.sharing) {
    const int64_t items = sharing->pass.tiling.items;
    add(sharing->sizes_at, items, 4);
    add(sharing->rows_at, items * sharing->capacity, sharing->short_rows ? 2 : 4);
    add(sharing->masks_at, items * sharing->pass.tiling.tile_queries, sharing->capacity / 8);
  }
  if (const auto& splitting = plan.splitting) {
    const int64_t rows = 2 * plan.pass.grid.blocks * round_up(plan.pass.tiling.rows(), 8);
    add(splitting->starts_at, plan.pass.tiling.units + 2, 4);
    add(splitting->owners_at, splitting->teams, 4);
    add(splitting->sums_at, rows * plan.variant.value_dim, 4);
    add(splitting->softmax_at, rows, sizeof(mla::PartialSoftmax));
  }
  return regions;
}

TEST(MlaPlan, WorkspaceRegionsAreAlignedDisjointAndBounded) {
  for_random_plans([](const PagedCase& spec, const mla::Plan& plan, const gpu::DeviceFacts&) {
    ASSERT_FALSE(plan.q_at || plan.out_at);
    int64_t end = 0;
    for (const auto& [offset, bytes] : regions_of(plan)) {
      EXPECT_EQ(offset % 16, 0);
      EXPECT_GE(offset, end);
      end = offset + bytes;
    }
    EXPECT_EQ(plan.workspace_bytes, static_cast<std::size_t>(end));
    // Beyond a fixed amount it follows the lists, never queries x keys.
    const mla::Tiling& tiling = plan.pass.tiling;
    const int64_t lists = int64_t{tiling.units} * tiling.tile_queries;
    EXPECT_LE(end, (64 << 20) + (plan.sharing ? lists * (8 * spec.source.picks + 256) : 0));
  });
}

TEST(MlaPlan, LaunchesFitTheCardAndCoverEveryRow) {
  for_random_plans([](const PagedCase& spec, const mla::Plan& plan, const gpu::DeviceFacts& facts) {
    const Case& queries = spec.queries;
    for (const mla::Pass& pass : passes_of(plan)) {
      const mla::Tiling& tiling = pass.tiling;
      EXPECT_TRUE(pass.grid.blocks >= 1 && pass.grid.blocks <= facts.multiprocessors)
          << pass.grid.blocks;
      EXPECT_LE(pass.grid.shared_bytes, facts.shared_bytes);
      EXPECT_LE(tiling.rows(), mla::wide_rows(facts));
      EXPECT_LE(tiling.tile_queries, mla::kMaxTileQueries);
      EXPECT_EQ(tiling.items, queries.batch * queries.groups *
                                  ceil_div<int64_t>(queries.queries, tiling.tile_queries) *
                                  ceil_div<int64_t>(queries.group_heads, tiling.tile_heads));
      EXPECT_TRUE(plan.splitting || pass.counters_at || pass.grid.blocks == tiling.items);
    }
    if (plan.sharing) {
      EXPECT_LE(plan.sharing->union_shared_bytes, facts.shared_bytes);
      EXPECT_TRUE(plan.sharing->capacity > 0 && plan.sharing->capacity % mla::kTileKeys == 0);
    }
    if (queries.batch_invariant) {
      EXPECT_TRUE(!plan.sharing && !plan.splitting && plan.pass.tiling.tile_queries == 1);
    }
  });
}

TEST(MlaPlan, PortablePlansNeedNoMoreScratchThanHoppers) {
  int shared = 0;
  int split = 0;
  for_random_plans([&](const PagedCase& spec, const mla::Plan& plan,
                       const gpu::DeviceFacts& facts) {
    if (facts.is_hopper()) return;
    const mla::Plan hopper =
        plan_of(spec, {gpu::kHopper, facts.multiprocessors, gpu::shared_bytes_of(gpu::kHopper)});
    // Counters, padding and the lists of work are not held to it.
    const int64_t lists =
        plan.sharing || plan.splitting ? 12 * int64_t{plan.pass.tiling.units} + 4096 : 8;
    EXPECT_LE(plan.workspace_bytes, hopper.workspace_bytes + lists);
    shared += plan.sharing ? 1 : 0;
    split += plan.splitting ? 1 : 0;
  });
  EXPECT_GT(shared, 100);
  EXPECT_GT(split, 100);
}

TEST(MlaPlan, SpansCoverEveryUnitOnce) {
  int even = 0;
  int measured = 0;
  for_random_plans([&](const PagedCase&, const mla::Plan& plan, const gpu::DeviceFacts&) {
    if (!plan.splitting) return;
    const mla::Splitting& splitting = *plan.splitting;
    const mla::Tiling& tiling = plan.pass.tiling;
    EXPECT_EQ(plan.pass.grid.blocks, splitting.teams * tiling.head_blocks);
    EXPECT_GT(splitting.join_blocks, 0);
    if (splitting.starts_at) {
      ++measured;
      // One thread for each unit, and one for their end.
      EXPECT_LT(tiling.units, mla::kScheduleThreads);
      return;
    }
    ++even;
    // Spans lie end to end, so they cover all if the last one holds the last unit's end.
    const int64_t cost = int64_t{tiling.units} * splitting.unit_cost;
    EXPECT_LT(int64_t{splitting.teams - 1} * splitting.length, cost);
    EXPECT_GE(int64_t{splitting.teams} * splitting.length, cost);
  });
  EXPECT_GT(even, 100);
  EXPECT_GT(measured, 100);
}

}  // namespace
}  // namespace sparsetile::test
