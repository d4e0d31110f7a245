#include "cpu/each_target.h"
#include "indexer/call.h"

namespace sparsetile::test {
namespace {

// The threads decide how rows are blocked, and whether columns are split.
void expect_right(const IndexCase& spec) {
  SCOPED_TRACE(to_string(spec));
  IndexCall call(spec);
  const IndexArguments arguments = call.arguments(Device{});
  for (const int threads : {1, 3}) {
    cpu::set_threads(threads);
    Array scores = call.new_scores();
    run_index_scores(arguments, scores);
    EXPECT_TRUE(call.are_right(scores));
    cpu::set_threads(4 - threads);
    Array picks = call.new_picks();
    run_select_tokens(arguments, picks);
    EXPECT_TRUE(are_top_k(picks, scores));
  }
}

TEST_P(CpuKernels, RandomIndexerCallsMatchTheReference) {
  constexpr DType kTypes[] = {DType::kFloat8E4M3, DType::kBFloat16, DType::kFloat16,
                              DType::kFloat32};
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    Random random(seed);
    expect_right({.dtype = kTypes[seed % 4],
                  .queries = random.between(1, 20),
                  .heads = random.between(1, 40),
                  .head_dim = random.between(1, 70),
                  .columns = random.between(1, 400),
                  .windows = WindowKind::kRandom,
                  .any_layout = seed >= 4,
                  .seed = seed});
  }
}

TEST_P(CpuKernels, ThreadsShareALongRowOfPages) {
  for (const WindowKind windows : {WindowKind::kCausal, WindowKind::kWild}) {
    expect_right({.form = KeyForm::kPaged,
                  .queries = 2,
                  .heads = 3,
                  .columns = 4096,
                  .top_k = 100,
                  .windows = windows});
  }
}

// With one head, half of the scores are zero, so the cut falls among ties.
TEST_P(CpuKernels, TiesAcrossThreadsGoToTheLowerPosition) {
  for (const std::int64_t top_k : {200, 3500}) {
    expect_right({.queries = 3, .heads = 1, .head_dim = 4, .columns = 6000, .top_k = top_k});
  }
}

}  // namespace
}  // namespace sparsetile::test
