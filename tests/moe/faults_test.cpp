// Calls that are refused, and ranks that fail.

#include <array>
#include <barrier>
#include <chrono>
#include <thread>

#include "moe/group_fixture.h"
#include "sparsetile/error.h"

namespace sparsetile::test {
namespace {

const Layer kSoundLayer{.tokens = {4, 6, 5}, .identity = true};

class MoeFaults : public GroupTest {
 protected:
  /// Rank 1 spoils its arguments and gets `own`. The others get `others`, whether they ask at once
  /// or after their combine. Then the group works.
  static void expect_error_on_all(Crossing crossing, const std::function<void(LayerPass&)>& spoil,
                                  std::string_view operation, std::string_view own,
                                  std::string_view others) {
    auto ranks = make_group(3, small_options({0, 0, 1}), crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass pass(rank, kSoundLayer);
      if (rank.index() == 1) spoil(pass);
      const auto layer = [&] {
        pass.dispatch();
        if (rank.index() == 0) rank.check();
        pass.combine();
        rank.check();
      };
      EXPECT_TRUE(refuses<InvalidArgument>(layer, operation, rank.index() == 1 ? own : others));
      if (on_gpu() && rank.index() == 2) {
        EXPECT_TRUE(pass.sums_are_nan());
      }
      EXPECT_TRUE(LayerPass(rank, kSoundLayer).run());
    });
  }

  static void expect_timeout_naming(int missing, moe::Rank& rank, LayerPass& pass, bool combines) {
    const auto call = [&] {
      combines ? pass.combine() : pass.dispatch();
      rank.check();
    };
    const std::string name = "rank " + std::to_string(missing) + " ";
    EXPECT_TRUE(refuses<Timeout>(call, combines ? "combine" : "dispatch", name));
    EXPECT_TRUE(refuses<Timeout>([&] { pass.dispatch(); }, "", name));
  }
};

TEST_P(MoeFaults, TooManyTokensOnOneRankAreAnErrorOnAll) {
  for (const Crossing crossing : crossings()) {
    expect_error_on_all(
        crossing, [](LayerPass& pass) { pass.tokens.expert_ids.shape[0] = 13; }, "dispatch",
        "rank 1 has 13 tokens, expected at most max_tokens, 12", "rank 1 has 13 tokens");
  }
}

TEST_P(MoeFaults, ARankThatNeverChecksGetsTheErrorFromItsCombine) {
  for (const Crossing crossing : crossings()) {
    auto ranks = make_group(3, small_options({0, 0, 1}), crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass pass(rank, kSoundLayer);
      if (rank.index() == 1) pass.tokens.expert_ids.shape[0] = 13;
      const auto layer = [&] {
        pass.dispatch();
        rank.traffic();  // Only to wait for the card.
        pass.combine();
      };
      EXPECT_TRUE(refuses<InvalidArgument>(layer, "dispatch", "rank 1 has 13 tokens"));
      EXPECT_TRUE(LayerPass(rank, kSoundLayer).run());
    });
  }
}

TEST_P(MoeFaults, ADispatchCanBeCombinedAfterALaterOneFailed) {
  for (const Crossing crossing : crossings()) {
    moe::GroupOptions options = small_options({0, 0, 1});
    options.timeout = 10;
    auto ranks = make_group(3, options, crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass sound(rank, kSoundLayer);
      LayerPass spoilt(rank, kSoundLayer);
      if (rank.index() == 1) spoilt.tokens.expert_ids.shape[0] = 13;
      sound.dispatch();
      EXPECT_TRUE(refuses<InvalidArgument>([&] { spoilt.run(); }, "dispatch", "rank 1 has 13"));
      // The others share its stream, so they must not run ahead.
      if (rank.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      sound.combine();
      rank.check();
      EXPECT_TRUE(sound.got_its_sums());
    });
  }
}

TEST_P(MoeFaults, AnotherShapeOnOneRankIsAnErrorOnAll) {
  expect_error_on_all(
      Crossing::kMapped, [](LayerPass& pass) { pass.tokens.x.shape[1] = 128; }, "dispatch",
      "x has shape [6, 128], expected [6, 136]", "rank 1 refused");
  expect_error_on_all(
      crossings().back(), [](LayerPass& pass) { pass.expert_rows.shape[1] = 128; }, "combine",
      "expected rows of hidden, 136", "rank 1 refused");
}

TEST_P(MoeFaults, RoutesThatDoNotFitAreAnErrorOnAll) {
  constexpr std::string_view kText = "on rank 1, the routes are not those of a dispatch that fits";
  expect_error_on_all(
      Crossing::kMapped, [](LayerPass& pass) { pass.out.shape[0] = 5; }, "combine", kText, kText);
  expect_error_on_all(
      crossings().back(), [](LayerPass& pass) { pass.expert_rows.shape[0] = 1; }, "combine", kText,
      kText);
}

TEST_P(MoeFaults, Fp8OnOneRankIsAnErrorOnAll) {
  for (const Crossing crossing : crossings()) {
    auto ranks = make_group(2, small_options({0, 1}), crossing);
    on_each_rank(ranks, [&](moe::Rank& rank) {
      const bool fp8 = rank.index() == 1;
      LayerPass pass(rank, {.tokens = {4, 6}, .form = fp8 ? TokenForm::kFp8 : TokenForm::kPlain});
      EXPECT_TRUE(refuses<InvalidArgument>([&] { pass.run(); }, "dispatch",
                                           fp8 ? "rank 0 sends plain" : "rank 1 sends FP8"));
      EXPECT_TRUE(LayerPass(rank, {.tokens = {4, 6}}).run());
    });
  }
}

TEST_P(MoeFaults, OverflowIsAnErrorOnAllAndAFullRankIsNot) {
  for (const bool by_expert : {false, true}) {
    moe::GroupOptions options = small_options({0, 0, 1});
    (by_expert ? options.rows_per_expert : options.capacity) = 30;
    auto ranks = make_group(3, options, by_expert ? crossings().back() : Crossing::kMapped);
    const auto one_expert = [](std::int64_t) { return 4; };
    on_each_rank(ranks, [&](moe::Rank& rank) {
      LayerPass pass(rank, {.tokens = {4, 4, 3}, .choose = one_expert});
      EXPECT_TRUE(refuses<InvalidArgument>([&] { pass.run(); }, "dispatch",
                                           "rank 1 would receive 33 rows, expected at most"));
      EXPECT_TRUE(LayerPass(rank, {.tokens = {4, 3, 3}, .choose = one_expert}).run());
    });
  }
}

TEST_P(MoeFaults, CombiningDifferentDispatchesIsAnErrorOnAll) {
  auto ranks = make_group(3, small_options({0, 0, 1}));
  on_each_rank(ranks, [&](moe::Rank& rank) {
    LayerPass first(rank, kSoundLayer);
    LayerPass second(rank, kSoundLayer);
    first.dispatch();
    second.dispatch();
    const auto combine = [&] {
      (rank.index() == 2 ? second : first).combine();
      rank.check();
    };
    EXPECT_TRUE(refuses<InvalidArgument>(combine, "combine", "combines another dispatch"));
    EXPECT_TRUE(second.run());
  });
}

TEST_P(MoeFaults, CallsOutOfOrderAreAnErrorOnAll) {
  auto ranks = make_group(3, small_options());
  on_each_rank(ranks, [&](moe::Rank& rank) {
    LayerPass pass(rank, kSoundLayer);
    pass.dispatch();
    rank.check();
    const auto next = [&] {
      rank.index() == 0 ? pass.dispatch() : pass.combine();
      rank.check();
    };
    EXPECT_TRUE(refuses<InvalidArgument>(next, "", "is in another call"));
  });
}

TEST_P(MoeFaults, NamesARankThatNeverCalls) {
  moe::GroupOptions options = small_options({0, 1, 1});
  options.timeout = 1;
  auto ranks = make_group(3, options);
  std::barrier ready(3);
  on_each_rank(ranks, [&](moe::Rank& rank) {
    LayerPass pass(rank, kSoundLayer);
    ready.arrive_and_wait();
    const auto unchecked_layer = [&] {
      pass.dispatch();
      pass.combine();
    };
    if (rank.index() == 0) expect_timeout_naming(2, rank, pass, false);
    if (rank.index() == 1) {
      EXPECT_TRUE(refuses<Timeout>(unchecked_layer, "dispatch", "rank 2 "));
    }
  });
}

TEST_P(MoeFaults, NamesARankThatDiesBeforeItsCombine) {
  auto ranks = make_group(3, small_options({0, 1, 1}));
  std::barrier dispatched(3);
  on_each_rank(ranks, [&](moe::Rank& rank) {
    LayerPass pass(rank, kSoundLayer);
    pass.dispatch();
    rank.check();
    dispatched.arrive_and_wait();
    if (rank.index() == 2) {
      const moe::Rank last_moments = std::move(rank);
      return;
    }
    expect_timeout_naming(2, rank, pass, true);
  });
}

TEST_P(MoeFaults, KernelsGiveUpOnAPeerAndOnACrossingByThemselves) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no kernels";
  for (const int node : {0, 1}) {
    for (const bool exact : {false, true}) {
      moe::GroupOptions options = small_options({0, node});
      options.timeout = 0.05;
      options.exact = exact;
      auto ranks = split_group(2, options, false);
      LayerPass pass(ranks[0], {.tokens = {4, 6}});
      expect_timeout_naming(1, ranks[0], pass, false);
    }
  }
}

TEST_P(MoeFaults, RefusesArgumentsThatDoNotFitTheGroup) {
  auto ranks = make_group(1, small_options());
  LayerPass pass(ranks[0], {.tokens = {4}, .identity = true});
  const auto refused = [&](std::string_view text,
                           const std::function<void(moe::Tokens&, moe::Dispatched&)>& spoil) {
    moe::Tokens tokens = pass.tokens;
    moe::Dispatched got = pass.got;
    spoil(tokens, got);
    return refuses<InvalidArgument>([&] { ranks[0].dispatch(tokens, got); }, "dispatch", text);
  };
  EXPECT_TRUE(refused("expert_ids is float32",
                      [](auto& in, auto&) { in.expert_ids.dtype = DType::kFloat32; }));
  EXPECT_TRUE(
      refused("expected rows of top_k, 3", [](auto& in, auto&) { in.expert_ids.shape[1] = 2; }));
  EXPECT_TRUE(refused("x is float16", [](auto& in, auto&) { in.x.dtype = DType::kFloat16; }));
  EXPECT_TRUE(refused("expected e4m3 since x is",
                      [](auto& in, auto&) { in.x.dtype = DType::kFloat8E4M3; }));
  EXPECT_TRUE(
      refused("scales is missing", [](auto&, auto& got) { got.rows.dtype = DType::kFloat8E4M3; }));
  EXPECT_TRUE(refused("routes has shape", [](auto&, auto& got) { --got.routes.shape[0]; }));
  EXPECT_TRUE(
      refused("contiguous last dimension", [](auto&, auto& got) { got.rows.strides[1] = -1; }));
  EXPECT_TRUE(refused("overlaps x", [](auto& in, auto& got) { in.x.data = got.rows.data; }));
  EXPECT_TRUE(refused("weights is on", [](auto& in, auto&) {
    in.weights.device.type = on_gpu() ? DeviceType::kCpu : DeviceType::kCuda;
  }));
  const auto combine_unwritten_routes = [&] {
    pass.combine();
    ranks[0].check();
  };
  EXPECT_TRUE(refuses<InvalidArgument>(combine_unwritten_routes, "combine", "the routes are not"));
  EXPECT_TRUE(pass.run());

  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  LayerPass wild(ranks[0], {.tokens = {4}, .choose = [](std::int64_t) { return 9; }});
  EXPECT_TRUE(
      refuses<InvalidArgument>([&] { wild.dispatch(); }, "dispatch", "expert_ids[0, 0] is 9"));
}

SPARSETILE_TEST_ON(MoeFaults, Backend::kCpu, Backend::kGpu);

TEST(MoeGroup, RefusesOptionsThatMakeNoSense) {
  const auto refused = [](std::string_view text,
                          const std::function<void(moe::GroupOptions&)>& spoil) {
    moe::GroupOptions options{.experts = 4, .hidden = 8, .top_k = 2, .max_tokens = 10000};
    spoil(options);
    return refuses<Error>([&] { moe::group_bytes(2, options); }, "group_bytes", text);
  };
  EXPECT_TRUE(refused("hidden is 0", [](auto& options) { options.hidden = 0; }));
  EXPECT_TRUE(refused("experts is 5000", [](auto& options) { options.experts = 5000; }));
  EXPECT_TRUE(refused("max_tokens * top_k", [](auto& options) { options.max_tokens = 1 << 30; }));
  EXPECT_TRUE(refused("nodes has 3 entries", [](auto& options) { options.nodes = {0, 0, 1}; }));
  EXPECT_TRUE(refused("placement[1] is 2", [](auto& options) {
    options.placement = {0, 2, 1, 1};
  }));
  EXPECT_TRUE(refused("timeout is 0", [](auto& options) { options.timeout = 0; }));
  EXPECT_TRUE(refused("rounds", [](auto& options) { options.ring_tokens = 2; }));
  EXPECT_TRUE(refused("type is int32", [](auto& options) { options.dtype = DType::kInt32; }));
  EXPECT_TRUE(refused("top_k is 33", [](auto& options) {
    options.device.type = DeviceType::kCuda;
    options.top_k = 33;
  }));
}

/// What two ranks' `join` throws, when `spoil` changes rank 1's options.
std::array<std::string, 2> join_errors(const std::function<void(moe::GroupOptions&)>& spoil) {
  std::array<std::string, 2> errors;
  std::array<std::span<const std::byte>, 2> parts;
  std::barrier both(2);
  const auto join = [&](int rank) {
    const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      parts.at(rank) = mine;
      both.arrive_and_wait();
      std::ranges::copy(parts[1], std::ranges::copy(parts[0], all.begin()).out);
      both.arrive_and_wait();
    };
    moe::GroupOptions options{.experts = 4, .hidden = 8, .top_k = 2, .max_tokens = 3};
    if (rank == 1) spoil(options);
    try {
      moe::join({rank, 2, all_gather, [](auto, auto, double) {}}, options);
    } catch (const InvalidArgument& error) {
      errors.at(rank) = error.what();
    }
  };
  std::thread other(join, 1);
  join(0);
  other.join();
  return errors;
}

TEST(MoeGroup, JoinsOnAllRanksOrNone) {
  using Errors = std::array<std::string, 2>;
  EXPECT_EQ(join_errors([](auto& options) { options.timeout = 5; }), Errors{});
  const std::string differs = "join: hidden is 16 on rank 1, expected 8 as on rank 0";
  EXPECT_EQ(join_errors([](auto& options) { options.hidden = 16; }), (Errors{differs, differs}));
  EXPECT_EQ(join_errors([](auto& options) { options.top_k = 0; }),
            (Errors{"join: rank 1 could not join; its own error says why",
                    "join: top_k is 0, expected at least 1"}));
}

}  // namespace
}  // namespace sparsetile::test
