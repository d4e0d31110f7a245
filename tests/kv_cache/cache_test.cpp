// KVCache against a naive cache, and its refusals.

#include <numeric>

#include "core/arithmetic.h"
#include "kv_cache/trial.h"
#include "sparsetile/error.h"
#include "support/backend.h"

namespace sparsetile::test::kv {
namespace {

using Integers = std::vector<std::int64_t>;

class Caching : public BackendTest {
 protected:
  static bool on_model() { return seeds(1, 0) == 1; }

  static void run_trials(Setting setting, int trials, int operations) {
    if (on_model()) setting.longest_step = 20;
    setting.odd_pages |= !on_gpu();
    for (int seed = 0; seed < trials; ++seed) {
      Trial trial(setting, device(), seed);
      for (int i = 0; i < operations; ++i) {
        trial.random_operation();
        if (!on_model() && i % 4 == 0) trial.check_state();
        ASSERT_FALSE(HasFailure()) << "seed " << seed << ", operation " << i;
      }
      trial.finish();
    }
  }

  /// On the CPU small and odd heads, which are quick.
  static Setting usual() { return on_gpu() ? Setting{} : Setting{DType::kFloat32, 10, 7}; }
};

TEST_P(Caching, RandomOperations) {
  Setting setting = usual();
  setting.odd_pages = !on_model();
  run_trials(setting, seeds(2, on_gpu() ? 4 : 10), seeds(25, 60));
}

TEST_P(Caching, E4m3Pages) {
  run_trials({DType::kFloat16, 64, 64, true, false, !on_model(), false, 40}, seeds(1, 4),
             seeds(20, 40));
}

TEST_P(Caching, InlineRope) {
  Setting setting = usual();
  setting.inline_rope = true;
  setting.masks = !on_model();
  setting.longest_step = 12;  // Inline, a key's angle is a float32.
  run_trials(setting, seeds(1, on_gpu() ? 4 : 15), seeds(15, 50));
}

TEST_P(Caching, FunctionsSeeTruePositions) {
  if (on_model()) GTEST_SKIP() << "its kernels take too long to compile for the host model";
  Setting setting = usual();
  setting.functions = true;
  setting.longest_step = 60;
  run_trials(setting, on_gpu() ? 3 : 8, 50);
}

TEST_P(Caching, WindowsAndTreesPastAWordOfTheBlockLists) {
  if (on_model()) GTEST_SKIP() << "too long for the host model";
  Setting setting = on_gpu() ? Setting{} : Setting{DType::kFloat32, 2, 1};
  setting.longest_step = 2400;
  Trial trial(setting, device(), 1);
  trial.add(0, {});
  trial.add(1, {300, 130});
  trial.step({1}, {4300});
  trial.fork(1, 2, 4200);
  Integers tree(300);
  std::iota(tree.begin(), tree.end(), -1);
  tree[150] = tree[290] = 3;
  trial.step({2, 0, 1}, {300, 5, 1}, {tree, {}, {}});
  trial.finish();
}

SPARSETILE_TEST_ON(Caching, Backend::kCpu, Backend::kGpu);

/// Pages of 4 tokens, on the CPU.
class CacheRules : public testing::Test {
 protected:
  static constexpr std::int64_t kPages = 12;

  std::int64_t used() const { return kPages - cache.free_pages(); }
  Step begin(const Integers& seqs, const Integers& lengths,
             const std::vector<Integers>& parents = {}) {
    return cache.begin(seqs, lengths, parents);
  }

  void attend(const Step& step, std::int64_t rows, std::int64_t layer = 0,
              const AttentionOptions& options = {}) {
    Array x(DType::kFloat32, {rows, 1, 2}, Layout::kContiguous);
    Array out(DType::kFloat32, {rows, 1, 2}, Layout::kContiguous);
    Array lse(DType::kFloat32, {rows, 1}, Layout::kContiguous);
    x.fill_normal(random);
    step.attend(layer, x.on({}), x.on({}), x.on({}), {out.on({}), lse.on({})}, options);
  }

  /// Whether the call throws, and leaves the memory, the pages, and sequences 0 and 1 as they were.
  template <class ErrorType = InvalidArgument, class Call>
  testing::AssertionResult refused(std::string_view text, const Call& call) {
    const auto state = [&] {
      return std::tuple(memory.bytes(), cache.free_pages(), cache.length(0), cache.length(1));
    };
    const auto before = state();
    const testing::AssertionResult result = refuses<ErrorType>(call, "", text);
    return state() == before ? result : testing::AssertionFailure() << "the cache has changed";
  }

  Random random{0};
  KVCacheConfig config{.layers = 1,
                       .kv_heads = 1,
                       .head_dim = 2,
                       .dtype = DType::kFloat32,
                       .page_size = 4,
                       .limits = {kPages, 3, 40, 36}};
  Array memory{DType::kUInt8, {KVCache::memory_bytes(config)}, Layout::kContiguous};
  KVCache cache{config, memory.on({})};
};

TEST_F(CacheRules, ASequenceWastesLessThanAPage) {
  cache.add(0);
  for (const std::int64_t count : {1, 3, 1, 9, 0, 2}) {
    begin({0}, {count});
    EXPECT_EQ(used(), ceil_div<std::int64_t>(cache.length(0), 4));
  }
  cache.pop(0, 8);
  EXPECT_EQ(used(), 2);
}

TEST_F(CacheRules, AWindowHoldsABoundedNumberOfPages) {
  cache.add(0, {9, 2});
  for (int i = 0; i < 10'000; ++i) {
    begin({0}, {1});
    ASSERT_LE(used(), 1 + 4);  // The sinks; then 9 + 1 tokens, which may touch 4 pages.
  }
  EXPECT_EQ(cache.length(0), 10'000);
}

TEST_F(CacheRules, ForksCopyOnlyAPartlyFilledPageThatIsWritten) {
  cache.add(0);
  begin({0}, {10});
  cache.fork(0, 1);
  cache.fork(0, 2, 8);
  begin({0, 1}, {0, 0});
  EXPECT_EQ(used(), 3);
  begin({0, 1}, {1, 1});  // One copies, and the other is then alone.
  EXPECT_EQ(used(), 4);
  begin({2}, {1});
  EXPECT_EQ(used(), 5);
}

TEST_F(CacheRules, AStepMayUseThePagesThatItsWindowsFree) {
  cache.add(0, {4});
  cache.add(1);
  begin({0, 1}, {32, 8});
  cache.fork(0, 2);
  EXPECT_TRUE(refused<CacheFull>("needs 5 pages, but 2", [&] { begin({1, 0}, {20, 0}); }));
  begin({1, 0, 2}, {20, 0, 0});
  EXPECT_EQ(used(), 8);
}

TEST_F(CacheRules, RefusalsChangeNothing) {
  cache.add(0);
  cache.add(1, {4, 1});
  attend(begin({0, 1}, {6, 20}), 26);
  const Step step = begin({1, 0}, {1, 3}, {{}, {-1, -1, 0}});
  attend(step, 4);
  EXPECT_TRUE(refused("exists already", [&] { cache.add(0); }));
  EXPECT_TRUE(refused("exists already", [&] { cache.fork(1, 0); }));
  EXPECT_TRUE(refused("window is 0", [&] { cache.add(2, {0}); }));
  EXPECT_TRUE(refused("without a window", [&] { cache.add(2, {{}, 1}); }));
  EXPECT_TRUE(refused("no sequence 2", [&] { cache.fork(2, 3); }));
  EXPECT_TRUE(refused("no sequence 2", [&] { cache.pop(2, 0); }));
  EXPECT_TRUE(refused("no sequence 2", [&] { cache.remove(2); }));
  EXPECT_TRUE(refused("no sequence 2", [&] { begin({1, 2}, {1, 1}); }));
  EXPECT_TRUE(refused("names 1 twice", [&] { begin({1, 1}, {1, 1}); }));
  EXPECT_TRUE(refused("count is 10", [&] { cache.pop(0, 10); }));
  EXPECT_TRUE(refused("count is -1", [&] { cache.pop(0, -1); }));
  EXPECT_TRUE(refused("position is 22", [&] { cache.fork(1, 2, 22); }));
  EXPECT_TRUE(refused("freed history", [&] { cache.fork(1, 2, 19); }));
  EXPECT_TRUE(refused("freed history", [&] { cache.pop(1, 2); }));
  EXPECT_TRUE(refused("accept a leaf", [&] { cache.fork(0, 2); }));
  EXPECT_TRUE(refused("expected accept", [&] { begin({0}, {1}); }));
  EXPECT_TRUE(refused("no draft tree", [&] { cache.accept(1, 0); }));
  EXPECT_TRUE(refused("leaf is 3", [&] { cache.accept(0, 3); }));
  EXPECT_TRUE(refused("has parent 1", [&] { begin({1}, {2}, {{-1, 1}}); }));
  EXPECT_TRUE(refused("has 1 parents", [&] { begin({1}, {2}, {{-1}}); }));
  EXPECT_TRUE(refused("lengths has 2", [&] { begin({1}, {1, 1}); }));
  EXPECT_TRUE(refused("gets -1 tokens", [&] { begin({1}, {-1}); }));
  EXPECT_TRUE(refused("max_step_tokens", [&] { begin({1}, {41}); }));
  EXPECT_TRUE(refused("max_seqs", [&] { begin({1, 2, 3, 4}, {1, 1, 1, 1}); }));
  EXPECT_TRUE(refused<CacheFull>("needs 7 pages", [&] { begin({1}, {28}); }));
  EXPECT_TRUE(refused("layer is 1", [&] { attend(step, 4, 1); }));
  EXPECT_TRUE(refused("each of 4 new tokens", [&] { attend(step, 3); }));
  EXPECT_TRUE(refused("q_offset is given", [&] { attend(step, 4, 0, {.q_offset = 1}); }));
  EXPECT_TRUE(refused("softcap is -1", [&] { attend(step, 4, 0, {.softcap = -1}); }));
  attend(step, 4);  // None of them has ended the step.
  cache.accept(0, 2);
  EXPECT_TRUE(refused("cache has changed", [&] { attend(step, 4); }));
  EXPECT_TRUE(refused<CacheFull>("needs 8 pages", [&] { begin({0, 1}, {4, 28}); }));
  cache.pop(1, 21);
  EXPECT_TRUE(refused<Unsupported>("raise max_seq_tokens", [&] { begin({0}, {29}); }));
}

TEST_F(CacheRules, EveryChangeEndsAStep) {
  cache.add(0);
  cache.add(1);
  const std::vector<std::function<void()>> changes{
      [&] { cache.add(2); }, [&] { cache.fork(0, 3); }, [&] { cache.pop(0, 1); },
      [&] { cache.remove(2); }, [&] { begin({1}, {1}); }};
  for (const auto& change : changes) {
    const Step step = begin({0}, {1});
    change();
    EXPECT_TRUE(refused("cache has changed", [&] { attend(step, 1); }));
  }
}

TEST_F(CacheRules, TablesStayModestForALargePool) {
  const std::int64_t pages = std::int64_t{1} << 24;
  config = {.layers = 1, .kv_heads = 1, .head_dim = 8, .limits = {pages}};
  EXPECT_LT(KVCache::memory_bytes(config) - pages * 16 * 2 * 8 * 2, 70 << 20);
  config.limits.num_pages = std::int64_t{1} << 40;
  EXPECT_TRUE(refuses<Unsupported>([&] { KVCache::memory_bytes(config); }, "KVCache", "num_pages"));
}

}  // namespace
}  // namespace sparsetile::test::kv
