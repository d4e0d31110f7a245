// Processes that share one card: CUDA IPC within a node, and NCCL over loopback across nodes.

#include <fmt/format.h>

#include "gpu/timing.h"
#include "moe/layer.h"
#include "processes.h"
#include "sparsetile/error.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

moe::GroupOptions card_options(std::vector<int> nodes) {
  return {.experts = 16,
          .hidden = 1032,
          .top_k = 4,
          .max_tokens = 32,
          .device = {DeviceType::kCuda, 0},
          .nodes = std::move(nodes),
          .max_sms = 8};
}

Layer card_layer(int ranks, TokenForm form = TokenForm::kPlain) {
  Layer layer{.tokens = {32, 0, 5, 21}, .form = form};
  layer.tokens.resize(ranks);
  return layer;
}

/// A dispatch and its combine, in a graph.
struct CapturedPass {
  CapturedPass(moe::Rank& rank, const gpu::Stream& stream)
      : pass(rank, {.tokens = card_layer(rank.ranks()).tokens, .identity = true}, stream.handle()),
        graph(stream, [&](void* /*stream*/) {
          pass.dispatch();
          pass.combine();
        }) {}

  LayerPass pass;
  gpu::Graph graph;
};

/// Gives the traffic of the first pass.
moe::Traffic expect_exact_passes(moe::Rank& rank, const gpu::Stream& stream) {
  LayerPass pass(rank, card_layer(rank.ranks()), stream.handle());
  EXPECT_TRUE(pass.run());
  const moe::Traffic traffic = rank.traffic({stream.handle()});
  EXPECT_EQ(traffic.dispatch_payload_bytes, pass.expected_traffic().dispatch_payload_bytes);
  EXPECT_EQ(traffic.combine_payload_bytes, pass.expected_traffic().combine_payload_bytes);
  EXPECT_TRUE(LayerPass(rank, card_layer(rank.ranks(), TokenForm::kFp8), stream.handle()).run());
  return traffic;
}

void expect_exact_replays(moe::Rank& rank, const gpu::Stream& stream) {
  CapturedPass captured(rank, stream);
  for (const int seed : {1, 2}) {
    captured.pass.reseed(seed);
    captured.graph.replay(stream);
    captured.graph.replay(stream);
    rank.check({stream.handle()});
    EXPECT_TRUE(captured.pass.got_its_rows());
    EXPECT_TRUE(captured.pass.got_its_sums());
  }
}

enum class Ending : std::uint8_t { kDies, kNeverCalls };

void expect_all_name_the_last_rank(const std::vector<int>& nodes, Ending ending, bool in_graph) {
  in_processes(static_cast<int>(nodes.size()), [&](const moe::Communicator& communicator) {
    const int last = communicator.ranks - 1;
    moe::GroupOptions options = card_options(nodes);
    options.timeout = 3;
    const gpu::Stream stream(0);
    moe::Rank rank = moe::join(communicator, options);
    CapturedPass captured(rank, stream);
    meet(communicator);
    captured.graph.replay(stream);
    rank.check({stream.handle()});
    meet(communicator);
    if (rank.index() == last && ending == Ending::kDies) die();
    const auto step = [&] {
      if (in_graph) {
        captured.graph.replay(stream);
        captured.graph.replay(stream);
      } else {
        captured.pass.dispatch();
        captured.pass.combine();
      }
      rank.check({stream.handle()});
    };
    if (rank.index() != last) {
      EXPECT_TRUE(refuses<Timeout>(step, "", fmt::format("rank {} ", last)));
      EXPECT_THROW(step(), Timeout);
    }
    if (ending == Ending::kDies) return;
    moe::Rank afresh = moe::join(communicator, card_options(nodes));
    expect_exact_passes(afresh, stream);
  });
}

using GpuProcesses = GpuProcessTest;

TEST_F(GpuProcesses, FourAsTwoNodesEqualOneProcess) {
  in_processes(4, [](const moe::Communicator& communicator) {
    const gpu::Stream stream(0);
    moe::GroupOptions options = card_options({0, 0, 1, 1});
    moe::Rank whole = moe::join(communicator, options);
    const moe::Traffic of_whole = expect_exact_passes(whole, stream);
    expect_exact_replays(whole, stream);

    options.exact = true;
    moe::Rank exact = moe::join(communicator, options);
    const moe::Traffic of_exact = expect_exact_passes(exact, stream);
    EXPECT_LE(of_exact.dispatch_payload_bytes, of_exact.dispatch_wire_bytes);
    if (communicator.rank != 0) {
      EXPECT_LT(of_exact.dispatch_wire_bytes, of_whole.dispatch_wire_bytes);
    }
  });
}

TEST_F(GpuProcesses, TakeOneNodeOrUnevenOnesAndSmallRings) {
  in_processes(4, [](const moe::Communicator& communicator) {
    const gpu::Stream stream(0);
    for (const std::vector<int>& nodes : {std::vector<int>{}, {0, 1, 0, 0}}) {
      moe::GroupOptions options = card_options(nodes);
      options.ring_tokens = 24;
      moe::Rank rank = moe::join(communicator, options);
      expect_exact_passes(rank, stream);
      expect_exact_replays(rank, stream);
    }
  });
}

TEST_F(GpuProcesses, NameARankThatDiesUnderAGraph) {
  expect_all_name_the_last_rank({0, 0, 1, 1}, Ending::kDies, true);
}

TEST_F(GpuProcesses, NameARankThatDiesOnOneOfThreeNodes) {
  expect_all_name_the_last_rank({0, 1, 2}, Ending::kDies, false);
}

TEST_F(GpuProcesses, NameARankThatNeverCallsAndCanJoinAgain) {
  expect_all_name_the_last_rank({0, 1, 2}, Ending::kNeverCalls, false);
}

TEST_F(GpuProcesses, AllFailToJoinWhenOneLacksNccl) {
  in_processes(2, [](const moe::Communicator& communicator) {
    if (communicator.rank == 1) setenv("SPARSETILE_NCCL", "/no/such/library", 1);
    EXPECT_TRUE(refuses<DeviceError>(
        [&] {
          moe::join(communicator, card_options({0, 1}));
        },
        "", communicator.rank == 1 ? "SPARSETILE_NCCL" : "rank 1 "));
  });
}

}  // namespace
}  // namespace sparsetile::test
