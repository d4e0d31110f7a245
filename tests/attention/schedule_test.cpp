// The scheduler's list, read back from the workspace.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "attention/plan.h"
#include "support/array.h"
#include "support/backend.h"

namespace sparsetile::attn {
namespace {

using test::Array;
using test::Random;

struct Listed : QueryTile {
  int partial_row;
  int split;
  int splits;
};

template <class T>
std::vector<T> read_back(const T* memory, std::size_t count) {
  std::vector<T> copy(count);
  gpu::copy_to_host(0, copy.data(), memory, count * sizeof(T));
  return copy;
}

class AttentionSchedule : public test::BackendTest {
 protected:
  static constexpr std::int64_t kKvHeads = 3;
  static constexpr std::int64_t kGroupHeads = 2;

  /// The scheduler reads no row of q, k or v, so they have only shapes.
  static Problem causal_problem(std::int64_t batch, std::int64_t queries, std::int64_t keys) {
    const auto rows = [&](std::int64_t count, std::int64_t heads) {
      return Tensor::contiguous(nullptr, DType::kBFloat16, {batch, count, heads, 128}, device());
    };
    Problem problem;
    problem.q = rows(queries, kKvHeads * kGroupHeads);
    problem.k = problem.v = rows(keys, kKvHeads);
    problem.batch = {batch, queries, keys};
    problem.causal = true;
    return problem;
  }

  /// Mostly ascending, with some entries anywhere, in or out of range.
  static Array untrusted_starts(std::int64_t sequences, std::int64_t rows, Random& random) {
    Array starts(DType::kInt64, {sequences + 1}, test::Layout::kContiguous);
    for (std::int64_t b = 0; b <= sequences; ++b) {
      const std::int64_t even = rows * (b + 1) / (sequences + 2);
      starts.set_integer(b, random.one_in(9) ? random.between(-rows, even + 300) : even);
    }
    if (random.one_in(3)) starts.set_integer(sequences, std::int64_t{1} << 40);
    return starts;
  }

  static Plan plan_of(const Problem& problem, int multiprocessors = 2) {
    return make_plan(problem, {90, multiprocessors, 232448});
  }

  static std::vector<Listed> list_of(const Problem& problem, int multiprocessors = 2) {
    const Plan plan = plan_of(problem, multiprocessors);
    const gpu::Buffer workspace(0, plan.workspace_bytes);
    const gpu::DeviceScope scope(0);
    Work work = queue_schedule(problem, plan, {nullptr, workspace.data(), workspace.bytes()}).work;
    const std::vector sections = read_back(work.sections, work.section_count);
    std::vector planes = read_back(work.tiles, Work::kPlanes * work.plane_tiles);
    work.tiles = planes.data();
    std::vector<Listed> tiles;
    for (std::int64_t i = 0; i < work.section_count; ++i) {
      EXPECT_LE(sections[i].jobs, work.capacity);
      for (const Job& job : read_back(work.jobs + i * work.capacity, sections[i].jobs)) {
        tiles.push_back({work.load_tile(job.tile), job.partial_row, job.split, job.splits});
      }
    }
    std::vector<int> writers(std::ssize(sections) * plan.partials.rows);
    for (const Listed& tile : tiles) {
      for (int row = 0; row < tile.rows() && tile.splits > 1; ++row) {
        EXPECT_EQ(++writers.at(tile.partial_row + tile.split * tile.rows() + row), 1);
      }
    }
    return tiles;
  }

  static void expect_each_row_once(const Problem& problem, const std::vector<Listed>& tiles) {
    std::vector<double> shares(problem.q.shape[0] * problem.queries() * problem.heads());
    for (const Listed& tile : tiles) {
      const int heads = tile.packing.heads;
      ASSERT_TRUE(tile.queries >= 1 && tile.rows() <= kMostTileRows && tile.row >= 0 &&
                  tile.row + tile.queries <= problem.queries() && tile.head % heads == 0);
      ASSERT_TRUE(tile.key_row >= 0 && tile.key_row + tile.end_key <= problem.keys());
      for (int row = 0; row < tile.rows(); ++row) {
        const std::int64_t query = tile.batch * problem.queries() + tile.row + row / heads;
        shares.at(query * problem.heads() + tile.head + row % heads) += 1.0 / tile.splits;
      }
    }
    EXPECT_TRUE(
        std::ranges::all_of(shares, [](double share) { return std::abs(share - 1) < 1e-9; }));
  }

  static int steps_of(const Listed& tile) {
    return ceil_div<int>(ceil_div(tile.end_key, 128) - tile.first_key / 128, tile.splits);
  }

  static bool longest_first(std::span<const Listed> tiles) {
    return std::ranges::is_sorted(tiles, std::greater<>(), steps_of);
  }
};

TEST_P(AttentionSchedule, ListsEachDenseRowOnceAndTheLongestFirst) {
  for (int seed = 0; seed < seeds(3, 30); ++seed) {
    Random random(seed);
    const std::int64_t batch = random.between(1, 4);
    Problem problem = causal_problem(batch, random.between(1, 2000), random.between(1, 2500));
    Array lengths(DType::kInt32, {batch}, test::Layout::kContiguous);
    for (std::int64_t b = 0; b < batch; ++b) lengths.set_integer(b, random.between(-100, 3000));
    problem.batch.kv_lengths = lengths.on(device());
    problem.window = random.pick<std::int64_t>({0, 1, 700});
    ASSERT_EQ(plan_of(problem).schedule.blocks, 1);
    const std::vector<Listed> tiles = list_of(problem);
    expect_each_row_once(problem, tiles);
    EXPECT_TRUE(longest_first(tiles)) << "seed " << seed;
  }
}

TEST_P(AttentionSchedule, ListsEachRaggedRowOnceWhateverTheStartsHold) {
  // The last count takes the block several rounds, and its runs do not fit shared memory.
  for (const std::int64_t sequences : {1, 7, 4200}) {
    Random random(sequences);
    Problem problem = causal_problem(1, random.between(1000, 9000), 40000);
    Array q_starts = untrusted_starts(sequences, problem.queries(), random);
    Array kv_starts = untrusted_starts(sequences, problem.keys(), random);
    problem.batch.count = sequences;
    problem.batch.q_starts = q_starts.on(device());
    problem.batch.kv_starts = kv_starts.on(device());
    expect_each_row_once(problem, list_of(problem));
  }
}

TEST_P(AttentionSchedule, KeepsKeysThatFillTheCacheTogether) {
  constexpr std::int64_t kTiles = 20;
  const Problem problem = causal_problem(1, kTiles / kGroupHeads * kMostTileRows, 65536);
  const std::vector<Listed> tiles = list_of(problem);
  expect_each_row_once(problem, tiles);
  for (std::int64_t kv_head = 0; kv_head < kKvHeads; ++kv_head) {
    const auto section = std::span(tiles).subspan(kv_head * kTiles, kTiles);
    for (const Listed& tile : section) EXPECT_EQ(tile.head / kGroupHeads, kv_head);
    EXPECT_TRUE(longest_first(section));
  }
}

TEST_P(AttentionSchedule, SplitsLongKeysOverAllBlocksAndLeavesShortOnesWhole) {
  constexpr int kBlocks = 132;
  Problem problem = causal_problem(3, 1, 1 << 20);
  Array lengths(DType::kInt32, {3}, test::Layout::kContiguous);
  for (const int b : {0, 2}) lengths.set_integer(b, 200);
  lengths.set_integer(1, 65536);
  problem.batch.kv_lengths = lengths.on(device());
  const std::vector<Listed> tiles = list_of(problem, kBlocks);
  expect_each_row_once(problem, tiles);
  EXPECT_EQ(steps_of(tiles.front()), 12) << "3 heads x 512 steps over 132 blocks";
  for (const Listed& tile : tiles) {
    EXPECT_EQ(tile.rows(), kGroupHeads);
    EXPECT_EQ(tile.splits > 1, tile.sequence == 1);
  }
  problem.batch_invariant = true;
  EXPECT_EQ(std::ssize(list_of(problem, kBlocks)), 3 * kKvHeads);
}

TEST_P(AttentionSchedule, SequencesWithAHeadStartComeFirstAmongEquals) {
  constexpr int kBlocks = 132;
  constexpr int kFirstSequences = kBlocks / kKvHeads;
  constexpr std::int64_t kBatch = 4 * kFirstSequences;
  Problem problem = causal_problem(kBatch, 1, 256);
  problem.block_table = Tensor::contiguous(nullptr, DType::kInt32, {kBatch, 1}, device());
  const Plan plan = plan_of(problem, kBlocks);
  EXPECT_EQ(plan.head_start_sequences, kFirstSequences);
  EXPECT_GT(plan.head_start_keys, 0);
  const std::vector<Listed> tiles = list_of(problem, kBlocks);
  ASSERT_EQ(std::ssize(tiles), kBatch * kKvHeads);
  for (const Listed& tile : std::span(tiles).first(kBlocks)) {
    EXPECT_LT(tile.sequence, kFirstSequences);
  }
}

TEST_P(AttentionSchedule, NoBlockEndsLongAfterTheOthers) {
  constexpr int kBlocks = 132;
  // Just over one, two and three tiles a block, just under two and four, and far fewer.
  for (const std::int64_t batch : {45, 89, 133, 85, 170, 1, 30}) {
    for (const std::int64_t queries : {1, 64}) {
      const Problem problem = causal_problem(batch, queries, 32768);
      const std::vector<Listed> tiles = list_of(problem, kBlocks);
      expect_each_row_once(problem, tiles);
      std::vector<int> ends(kBlocks);
      for (const Listed& tile : tiles) *std::ranges::min_element(ends) += steps_of(tile);
      const double fair = static_cast<double>(batch * kKvHeads * 256) / kBlocks;
      EXPECT_LT(std::ranges::max(ends), 1.2 * fair) << batch << " x " << queries;
    }
  }
}

SPARSETILE_TEST_ON(AttentionSchedule, test::Backend::kGpu);

}  // namespace
}  // namespace sparsetile::attn
