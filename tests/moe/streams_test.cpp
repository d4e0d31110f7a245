// Ranks on streams of their own, and graphs. The host model has neither.

#include <cstdlib>
#include <deque>

#include "gpu/launch.h"
#include "gpu/peers.h"
#include "gpu/timing.h"
#include "moe/group_fixture.h"
#include "sparsetile/error.h"

namespace sparsetile::test {
namespace {

// Graphs of two ranks must not share a hardware queue. The driver reads this when it starts.
[[maybe_unused]] const int kQueuesAsked = setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

class MoeStreams : public GroupTest {
 protected:
  static constexpr int kRanks = 8;

  static moe::GroupOptions two_nodes() {
    return {.experts = 64,
            .hidden = 1024,
            .top_k = 8,
            .max_tokens = 40,
            .device = device(),
            .nodes = {0, 0, 0, 0, 1, 1, 1, 1},
            .align = 8,
            .timeout = 10};
  }

  static Layer layer(std::uint64_t seed) {
    return {.tokens = {40, 0, 17, 40, 1, 33, 40, 8}, .seed = seed, .identity = true};
  }

  void start(const moe::GroupOptions& options) {
    ranks_ = moe::local_group(kRanks, options);
    for (int rank = 0; rank < kRanks; ++rank) streams_.emplace_back(0);
  }

  /// Adds a pass and its graph for each rank.
  void capture(const Layer& layer) {
    for (int rank = 0; rank < kRanks; ++rank) {
      LayerPass& pass = passes_.emplace_back(ranks_[rank], layer, streams_[rank].handle());
      graphs_.emplace_back(streams_[rank], [&](void* /*stream*/) {
        pass.dispatch();
        pass.combine();
      });
    }
  }

  void check(int rank) { ranks_[rank].check({streams_[rank].handle()}); }

  std::vector<moe::Rank> ranks_;
  std::deque<gpu::Stream> streams_;
  std::deque<LayerPass> passes_;
  std::deque<gpu::Graph> graphs_;
};

TEST_P(MoeStreams, EightRanksAsTwoNodesEqualOneProcess) {
  moe::GroupOptions options = two_nodes();
  options.experts = 256;
  options.hidden = 7168;
  options.align = 1;
  options.capacity = 512;
  start(options);
  on_each_rank(ranks_, [&](moe::Rank& rank) {
    for (const TokenForm form : {TokenForm::kPlain, TokenForm::kFp8}) {
      const Layer real{.tokens = layer(0).tokens, .form = form};
      EXPECT_TRUE(LayerPass(rank, real, streams_[rank.index()].handle()).run());
    }
  });
}

TEST_P(MoeStreams, TwoGraphsReplayInTurnWithNewInputsThroughSmallRings) {
  moe::GroupOptions options = two_nodes();
  options.ring_tokens = 16;
  start(options);
  capture(layer(0));
  capture(layer(0));
  for (int turn = 0; turn < 3; ++turn) {
    for (int i = 0; i < 2 * kRanks; ++i) passes_[i].reseed(2 * turn + i / kRanks);
    for (int repeat = 0; repeat < 10; ++repeat) {
      for (int i = 0; i < 2 * kRanks; ++i) graphs_[i].replay(streams_[i % kRanks]);
    }
    for (int rank = 0; rank < kRanks; ++rank) check(rank);
    for (LayerPass& pass : passes_) {
      EXPECT_TRUE(pass.got_its_rows());
      EXPECT_TRUE(pass.got_its_sums());
    }
  }
  const moe::Traffic once = LayerPass(ranks_[0], layer(0)).expected_traffic();
  EXPECT_GT(ranks_[0].traffic().dispatch_payload_bytes, 40 * once.dispatch_payload_bytes);
}

TEST_P(MoeStreams, KernelsWaitForCreditsFromAForwarderOnOneMultiprocessor) {
  moe::GroupOptions options = two_nodes();
  options.nodes = {0, 0, 0, 0, 0, 0, 0, 1};
  options.placement.assign(options.experts, 7);
  options.placement[0] = 0;
  // With one slot, only the credit keeps a source from overwriting what is still being read.
  options.ring_tokens = 1;
  options.max_sms = 1;
  start(options);
  capture(layer(0));
  for (int rank = 0; rank < kRanks; ++rank) graphs_[rank].replay(streams_[rank]);
  for (int rank = 0; rank < kRanks; ++rank) check(rank);
  for (LayerPass& pass : passes_) {
    EXPECT_TRUE(pass.got_its_rows());
    EXPECT_TRUE(pass.got_its_sums());
  }
}

TEST_P(MoeStreams, SomeRanksReplayWhileOthersCall) {
  moe::GroupOptions options = two_nodes();
  options.timeout = 3;
  start(options);
  capture(layer(0));
  on_each_rank(ranks_, [&](moe::Rank& rank) {
    const int me = rank.index();
    for (int turn = 0; turn < 3; ++turn) {
      if (turn > 0 && me % 2 == 0) {
        graphs_[me].replay(streams_[me]);
      } else {
        passes_[me].dispatch();
        passes_[me].combine();
      }
    }
    check(me);
  });
  for (LayerPass& pass : passes_) EXPECT_TRUE(pass.got_its_sums());
}

TEST_P(MoeStreams, GraphsNameTheRankThatDoesNotReplay) {
  moe::GroupOptions options = two_nodes();
  options.timeout = 0.5;
  start(options);
  capture(layer(0));
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank != 5) graphs_[rank].replay(streams_[rank]);
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank == 5) continue;
    EXPECT_TRUE(refuses<Timeout>([&] { check(rank); }, "dispatch", "rank 5 "));
  }
  EXPECT_TRUE(passes_[0].sums_are_nan());
}

TEST_P(MoeStreams, TwoGraphsAtOnceAreAnError) {
  start(two_nodes());
  capture(layer(0));
  capture(layer(1));
  // No other rank comes, so the first is still running when the second starts.
  graphs_[0].replay(streams_[0]);
  graphs_[kRanks].replay(streams_[1]);
  EXPECT_TRUE(refuses<InvalidArgument>([&] { check(0); }, "dispatch", "two calls of rank 0"));
}

TEST_P(MoeStreams, CallsOnOtherStreamsAndUsersOfTheirArraysAreOrdered) {
  start(two_nodes());
  on_each_rank(ranks_, [&](moe::Rank& rank) {
    const gpu::Stream& own = streams_[rank.index()];
    const gpu::Stream other(0);
    LayerPass first(rank, layer(1), own.handle());
    LayerPass second(rank, layer(2), other.handle());
    first.dispatch();
    const gpu::DeviceScope scope(0);
    gpu::Event dispatched(0);
    dispatched.record(own.handle());
    dispatched.precede(other.handle());
    const Tensor& x = first.tokens.x;
    if (x.shape[0] > 0)
      gpu::fill_bytes(0, x.data, kPoison, x.shape[0] * x.shape[1] * 2, other.handle());
    second.dispatch();
    first.combine();
    second.combine();
    rank.check({own.handle()});
    EXPECT_TRUE(first.got_its_sums());
    EXPECT_TRUE(second.got_its_sums());
  });
}

TEST_P(MoeStreams, DroppingAGroupLeavesACaptureIntact) {
  std::vector<moe::Rank> old = moe::local_group(2, small_options());
  std::vector<moe::Rank> ranks = moe::local_group(1, small_options());
  const gpu::Stream stream(0);
  LayerPass pass(ranks[0], {.tokens = {5}, .identity = true}, stream.handle());
  const gpu::Graph graph(stream, [&](void* /*stream*/) {
    pass.dispatch();
    old.clear();
    pass.combine();
  });
  graph.replay(stream);
  ranks[0].check({stream.handle()});
  EXPECT_TRUE(pass.got_its_sums());
}

SPARSETILE_TEST_ON(MoeStreams, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
