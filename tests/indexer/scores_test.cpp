// index_scores against float64, and select_tokens against the sorted scores.

#include <cmath>
#include <cstring>
#include <memory>

#include "core/arithmetic.h"
#include "core/tensor.h"
#include "indexer/call.h"
#include "indexer/random_cases.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

class Indexer : public BackendTest {
 protected:
  static void expect_right(const IndexCase& spec) {
    SCOPED_TRACE(to_string(spec));
    IndexCall call(spec);
    const IndexArguments arguments = call.arguments(device());
    Array scores = call.new_scores();
    run_index_scores(arguments, scores);
    EXPECT_TRUE(call.are_right(scores));
    Array picks = call.new_picks();
    run_select_tokens(arguments, picks);
    EXPECT_TRUE(are_top_k(picks, scores));
  }

  /// For calls that are too large to score in float64.
  static void expect_picks_of_the_scores(IndexCall& call) {
    const IndexArguments arguments = call.arguments(device());
    Array scores = call.new_scores();
    run_index_scores(arguments, scores);
    Array picks = call.new_picks();
    run_select_tokens(arguments, picks);
    EXPECT_TRUE(are_top_k(picks, scores)) << to_string(call.spec);
  }
};

TEST_P(Indexer, RandomCalls) {
  for (int seed = 0; seed < seeds(24, 120); ++seed)
    expect_right(random_index_case(seed, !on_gpu()));
}

TEST_P(Indexer, HeadCountsAndPicksWithoutPadding) {
  for (const std::int64_t heads : {1, 4, 8, 12, 20, 48, 96}) {
    expect_right({.queries = 3, .heads = heads, .columns = 130, .top_k = heads % 8 == 0 ? 100 : 1});
  }
}

TEST_P(Indexer, SpeculativeTokensOverAnyPageSize) {
  for (const std::int64_t queries : {3, 5}) {
    for (const std::int64_t page_size : {1, 16, 256}) {
      expect_right({.form = KeyForm::kPaged,
                    .sequences = 2,
                    .queries = queries,
                    .page_size = page_size,
                    .windows = WindowKind::kCausal});
    }
  }
}

TEST_P(Indexer, WeightsOfAnyMagnitudeAndQueriesOfOneSign) {
  for (const std::int64_t heads : {64, 128}) {
    IndexCall call({.queries = 6, .heads = heads, .columns = 70});
    constexpr float kFactors[] = {1e-25F, 1e25F, 0, 1, 3e-4F, 1};
    for (std::int64_t i = 0; i < call.weights.size(); ++i) {
      call.weights.set(i, std::abs(call.weights.get(i)) * kFactors[i / heads]);
    }
    call.weights.set(3 * heads, 1e6F);
    for (std::int64_t i = 4 * heads * 128; i < call.q.size(); ++i) {
      call.q.set(i, std::abs(call.q.get(i)) * (i % 5 == 0 ? 200 : 0.01F));
    }
    Array scores = call.new_scores();
    run_index_scores(call.arguments(device()), scores);
    EXPECT_TRUE(call.are_right(scores)) << heads << " heads";
  }
}

TEST_P(Indexer, LongRowsGoRoundTheRingOfKeys) {
  const std::int64_t columns = 64 * seeds(100, 400);
  expect_right({.form = KeyForm::kPaged, .columns = columns, .top_k = 200});
  expect_right({.queries = 7, .heads = 33, .columns = columns / 2 + 1, .top_k = 2049});
}

// With more rows than multiprocessors, Hopper keeps the halves of a score apart. All keys are one
// here, so the scales shape the scores, which are positive in even rows and negative in odd ones.
TEST_P(Indexer, SelectsAmongScoresThatShareTheirUpperBits) {
  constexpr std::int64_t kColumns = 5003;
  IndexCall call({.queries = processors() + 1, .columns = kColumns, .top_k = 400});
  for (std::int64_t i = 128; i < call.k.size(); ++i) call.k.set(i, call.k.get(i % 128));
  for (std::int64_t i = 0; i < call.weights.size(); ++i) {
    call.weights.set(i, i / 64 % 2 == 0 ? 0x1p-8F : -0x1p-8F);
  }
  const auto expect_top = [&](const auto& scale) {
    for (std::int64_t i = 0; i < kColumns; ++i) {
      call.k_scale.set(i, scale(static_cast<float>(i * 7919 % kColumns)));
    }
    expect_picks_of_the_scores(call);
  };
  expect_top([](float rank) { return 1 + rank * 0x1p-23F; });
  expect_top([](float rank) { return 1 + std::floor(rank / 45) * 0x1p-9F; });
  // The cut falls among tiny scores of both signs.
  expect_top([](float rank) {
    if (rank < 200) return -1.0F;
    return rank < 500 ? (rank - 300) * 0x1p-145F : rank;
  });
}

TEST_P(Indexer, ManyLongRowsWithWindows) {
  const std::int64_t rows = processors() + 1;
  IndexCall call({.form = KeyForm::kPaged, .queries = rows, .columns = 18048, .top_k = 300});
  call.block_table.set_integer(40, -1);
  call.starts = Array(DType::kInt32, {1, rows}, Layout::kContiguous);
  call.ends = Array(DType::kInt32, {1, rows}, Layout::kContiguous);
  for (std::int64_t row = 0; row < rows; ++row) {
    call.starts.set_integer(row, (77 + 8501 * row) % 18048);
    call.ends.set_integer(row, 18043 - 3 * row);
  }
  expect_picks_of_the_scores(call);
}

TEST_P(Indexer, EveryBlockScoresWholeStagesForManyQueries) {
  for (const std::int64_t heads : {32, 64, 128}) {
    expect_right(
        {.queries = 2 * 128 / heads + 1, .heads = heads, .columns = 64 * 6 * processors()});
  }
}

TEST_P(Indexer, MoreRowsThanOneLaunchTakes) {
  for (const KeyForm form : {KeyForm::kPaged, KeyForm::kRagged}) {
    // Empty windows keep it quick.
    IndexCall call({.form = form,
                    .sequences = 3,
                    .queries = 700,
                    .heads = 1,
                    .columns = 16,
                    .page_size = 8,
                    .top_k = 3,
                    .windows = WindowKind::kRandom});
    for (std::int64_t row = 0; row < 2030; ++row) {
      if (row % 101 != 0) call.ends.set_integer(row, 0);
    }
    IndexArguments arguments = call.arguments(device());
    Array scores = call.new_scores();
    run_index_scores(arguments, scores);
    EXPECT_TRUE(call.are_right(scores));
    if (seeds(0, 1) == 0) continue;  // The model is slow to start a block for each row.
    Array picks = call.new_picks();
    run_select_tokens(arguments, picks);
    EXPECT_TRUE(are_top_k(picks, scores));
  }
}

TEST_P(Indexer, SelectsWhereTheScoresAloneExceedTheScratch) {
  if (seeds(0, 1) == 0) GTEST_SKIP() << "too slow for the host model";
  constexpr std::int64_t kColumns = 262144;
  const std::int64_t rows = on_gpu() ? 4096 : 12;
  IndexCall call({.heads = 4, .head_dim = 16, .columns = kColumns});
  IndexArguments arguments = call.arguments(device());
  Array scores = call.new_scores();
  run_index_scores(arguments, scores);

  // Every row has that one query, and a window of its own.
  for (Tensor* tensor : {&arguments.q, &arguments.weights}) {
    tensor->shape[0] = rows;
    tensor->strides[0] = 0;
  }
  Array ends(DType::kInt32, {rows}, Layout::kContiguous);
  for (std::int64_t row = 0; row < rows; ++row) ends.set_integer(row, kColumns - 50 * row);
  arguments.options.ends = ends.on(device());
  Array picks = unwritten_picks({rows, 2048});
  run_select_tokens(arguments, picks);
  for (const std::int64_t row : {std::int64_t{0}, rows / 3, rows - 1}) {
    Array end(DType::kInt32, {1}, Layout::kContiguous);
    end.set_integer(0, ends.get_integer(row));
    Array one = unwritten_picks({1, 2048});
    for (int i = 0; i < 2048; ++i) one.set_integer(i, picks.get_integer(row * 2048 + i));
    EXPECT_TRUE(are_top_k(one, scores, {}, end)) << "row " << row;
  }
}

TEST_P(Indexer, PagesPastFourGiB) {
  constexpr std::int64_t kPageStride = 1'500'000'000;
  for (const std::int64_t page_size : {64, 3}) {
    IndexCall call({.form = KeyForm::kPaged, .columns = 2 * page_size, .page_size = page_size});
    IndexArguments arguments = call.arguments(device());
    Tensor& data = std::get<Pages>(arguments.k).data;
    // Only the pages themselves are ever touched.
    const std::size_t bytes = (call.k.rows() - 1) * kPageStride + call.k.width();
    const gpu::Buffer on_card = on_gpu() ? gpu::Buffer(0, bytes) : gpu::Buffer();
    const auto on_host = std::make_unique_for_overwrite<std::byte[]>(on_gpu() ? 0 : bytes);
    data.data = on_gpu() ? on_card.data() : on_host.get();
    data.strides[0] = kPageStride;
    // The first page of the sequence moves to the last place.
    const std::vector<unsigned char> pages = call.k.bytes();
    for (const std::int64_t entry : {0, 1}) {
      const std::int64_t place = call.k.rows() - 1 - entry;
      const unsigned char* page = &pages[call.block_table.get_integer(entry) * call.k.width()];
      if (on_gpu()) {
        gpu::copy_to_device(0, slice(data, 0, place).data, page, call.k.width());
      } else {
        std::memcpy(slice(data, 0, place).data, page, call.k.width());
      }
      call.block_table.set_integer(entry, place);
    }
    arguments.options.block_table = call.block_table.on(device());
    Array scores = call.new_scores();
    run_index_scores(arguments, scores);
    EXPECT_TRUE(call.are_right(scores)) << "pages of " << page_size;
  }
}

TEST_P(Indexer, EmptyExtents) {
  expect_right({.queries = 0});
  expect_right({.form = KeyForm::kPaged, .sequences = 0});
  expect_right({.queries = 2, .columns = 0});
  expect_right({.form = KeyForm::kPaged, .queries = 2, .columns = 0});
  expect_right({.queries = 2, .heads = 0, .columns = 70});
  expect_right({.queries = 2, .head_dim = 0, .columns = 70});
  expect_right({.queries = 2, .columns = 70, .top_k = 0});
}

TEST_P(Indexer, ARowsBitsDoNotDependOnItsBatch) {
  for (const std::int64_t heads : {32, 64, 128}) {
    IndexCall call({.queries = 7, .heads = heads, .columns = 200});
    const IndexArguments all = call.arguments(device());
    Array together = call.new_scores();
    run_index_scores(all, together);
    for (const std::int64_t row : {1, 6}) {
      Array alone(DType::kFloat32, {1, 200}, Layout::kContiguous, Array::Role::kResult);
      run_index_scores({slice(all.q, 0, row), all.k, slice(all.weights, 0, row), all.options},
                       alone);
      EXPECT_EQ(alone.row(0), together.row(row)) << heads << " heads, row " << row;
    }
  }
}

TEST_P(Indexer, WindowsAreRightWithoutTheFill) {
  IndexCall call({.queries = 5, .windows = WindowKind::kRandom});
  IndexArguments arguments = call.arguments(device());
  Array filled = call.new_scores();
  run_index_scores(arguments, filled);
  arguments.options.fill_outside = false;
  Array bare = call.new_scores();
  run_index_scores(arguments, bare);
  for (std::int64_t row = 0; row < 5; ++row) {
    for (std::int64_t i = call.starts.get_integer(row); i < call.ends.get_integer(row); ++i) {
      ASSERT_EQ(bare.get(row * 256 + i), filled.get(row * 256 + i));
    }
  }
}

SPARSETILE_TEST_ON(Indexer, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
