// What only a card shows: graphs, and a host that runs ahead of the stream.

#include "gpu/timing.h"
#include "kv_cache/trial.h"
#include "sparsetile/error.h"
#include "support/backend.h"
#include "support/workspace.h"

namespace sparsetile::test::kv {
namespace {

constexpr std::int64_t kGraphRows = 150;

/// Captures `attend` for every layer at the first step, and from then on only replays it.
class Replayer {
 public:
  explicit Replayer(Trial& trial) : trial_(trial) {}

  void operator()(const Step& step, std::vector<LayerArrays>& arrays) {
    if (!graph_) capture(step);
    for (std::size_t layer = 0; layer < arrays.size(); ++layer) {
      const std::array<Array*, 3> inputs{&arrays[layer].q, &arrays[layer].k, &arrays[layer].v};
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const std::vector<unsigned char> bytes = inputs[i]->bytes();
        gpu::copy_to_device(0, views_[layer][i].data, bytes.data(), bytes.size());
      }
    }
    graph_->replay(stream_);
    for (std::size_t layer = 0; layer < arrays.size(); ++layer) {
      for (Array LayerArrays::*result : {&LayerArrays::out, &LayerArrays::lse}) {
        Array& fixed = fixed_[layer].*result;
        fixed.fetch();
        for (std::int64_t row = 0; row < fixed.rows(); ++row) {
          (arrays[layer].*result).set_row(row, fixed.row(row));
        }
      }
    }
  }

 private:
  void capture(const Step& step) {
    constexpr Device kCard{DeviceType::kCuda, 0};
    fixed_ = trial_.make_arrays(kGraphRows);
    for (LayerArrays& one : fixed_) {
      views_.push_back({one.q.on(kCard), one.k.on(kCard), one.v.on(kCard), one.out.on(kCard),
                        one.lse.on(kCard)});
    }
    graph_.emplace(stream_, [&](void* captured) {
      for (std::int64_t layer = 0; layer < std::ssize(views_); ++layer) {
        const auto& [q, k, v, out, lse] = views_[layer];
        const std::size_t bytes =
            step.attend_workspace_bytes(layer, q, k, v, {out, lse}, trial_.options(), captured);
        EXPECT_LE(bytes, workspace_.bytes());
        step.attend(layer, q, k, v, {out, lse}, trial_.options(),
                    {captured, workspace_.data(), std::min(bytes, workspace_.bytes())});
      }
      EXPECT_TRUE(refuses<InvalidArgument>([&] { trial_.cache().begin({}, {}, {}, {captured}); },
                                           "begin", "being captured"));
    });
  }

  Trial& trial_;
  gpu::Stream stream_{0};
  gpu::Buffer workspace_{0, std::size_t{256} << 20};
  std::vector<LayerArrays> fixed_;
  std::vector<std::array<Tensor, 5>> views_;
  std::optional<gpu::Graph> graph_;
};

class CacheOnCard : public BackendTest {
 protected:
  static void replay_trials(const Setting& setting) {
    for (int seed = 0; seed < 3; ++seed) {
      Trial trial(setting, device(), seed);
      Replayer replayer(trial);
      trial.use_runner(kGraphRows, std::ref(replayer));
      // The captured step is as plain as can be.
      trial.add(1000, {});
      trial.step({1000}, {1});
      for (int i = 0; i < 60; ++i) {
        trial.random_operation();
        ASSERT_FALSE(HasFailure()) << "seed " << seed << ", operation " << i;
      }
      trial.finish();
    }
  }
};

TEST_P(CacheOnCard, AGraphServesEveryLaterStep) { replay_trials({}); }
TEST_P(CacheOnCard, AGraphWithInlineRope) {
  replay_trials({.inline_rope = true, .longest_step = 30});
}
TEST_P(CacheOnCard, AGraphWithFunctions) { replay_trials({.functions = true, .longest_step = 60}); }

/// Each read leaves a message of slots. They add up to far more than the first ring holds.
TEST_P(CacheOnCard, TheHostMayRunAhead) {
  constexpr std::int64_t kTokens = 3000;
  constexpr std::int64_t kReads = 400;
  const KVCacheConfig config{
      .layers = 1, .kv_heads = 1, .head_dim = 128, .limits = {.num_pages = 400, .max_seqs = 2}};
  Array memory(DType::kUInt8, {KVCache::memory_bytes(config)}, Layout::kContiguous);
  KVCache cache(config, memory.on(device()));
  Random random(0);
  Array x(DType::kBFloat16, {2 * kTokens, 1, 128}, Layout::kContiguous);
  Array out(DType::kBFloat16, x.shape(), Layout::kContiguous);
  Array lse(DType::kFloat32, {2 * kTokens, 1}, Layout::kContiguous);
  x.fill_normal(random);
  cache.add(0);
  cache.add(1);
  const Step step = cache.begin(std::array<std::int64_t, 2>{0, 1}, std::array{kTokens, kTokens});
  const Tensor rows = x.on(device());
  const AttentionResult result{out.on(device()), lse.on(device())};
  const GuardedWorkspace workspace(
      step.attend_workspace_bytes(0, rows, rows, rows, result, {}, {}));
  step.attend(0, rows, rows, rows, result, {}, workspace.context());

  const std::size_t read_bytes = kTokens * 128 * 2;
  const gpu::Buffer reads(0, (kReads + 1) * read_bytes);
  const auto target = [&](std::int64_t i) {
    return Tensor::contiguous(static_cast<std::byte*>(reads.data()) + i * read_bytes,
                              DType::kBFloat16, {kTokens, 1, 128}, device());
  };
  const gpu::Buffer busy(0, std::size_t{1} << 30);
  std::vector<std::int64_t> seqs;
  for (std::int64_t i = 0; i < kReads; ++i) {
    if (i % 2 == 0) gpu::fill_bytes(0, busy.data(), 0, busy.bytes());
    cache.read(seqs.emplace_back(random.between(0, 1)), 0, target(i), target(kReads));
  }
  const std::vector<unsigned char> expected = x.bytes();
  std::vector<unsigned char> actual(read_bytes);
  for (std::int64_t i = 0; i < kReads; ++i) {
    gpu::copy_to_host(0, actual.data(), target(i).data, read_bytes);
    ASSERT_TRUE(std::equal(actual.begin(), actual.end(), &expected[seqs[i] * read_bytes])) << i;
  }
}

SPARSETILE_TEST_ON(CacheOnCard, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::kv
