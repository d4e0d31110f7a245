#include "attention/call.h"
#include "cpu/each_target.h"

namespace sparsetile::test::attn {
namespace {

constexpr DType kTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

TEST_P(CpuKernels, RandomAttentionMatchesTheReference) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const Key key{.dtype = kTypes[seed % 3],
                  .head_dim = random.between(1, 24),
                  .value_dim = random.between(1, 24),
                  .aligned = false,
                  .softcap = random.one_in(3),
                  .mask_function = random.one_in(2),
                  .score_function = random.one_in(3)};
    EXPECT_TRUE(is_right(random_case(key, seed), Device{}));
  }
}

TEST_P(CpuKernels, RandomPagedAttentionMatchesTheReference) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const Key key{.dtype = kTypes[seed % 3],
                  .head_dim = random.between(2, 70),
                  .value_dim = random.between(1, 24),
                  .aligned = random.one_in(2),
                  .storage = seed % 2 == 0 ? Storage::kPages : Storage::kE4m3Pages,
                  .rotated = seed < 6};
    EXPECT_TRUE(is_right(random_case(key, seed), Device{}));
  }
}

TEST_P(CpuKernels, ALongSequenceAmongShortOnesGivesTheSameBitsOnAnyThreads) {
  Call call({.key = Key{.head_dim = 16, .value_dim = 16}.in(Storage::kPages),
             .ragged = true,
             .queries = {1, 1, 30, 2, 1, 1, 1},
             .keys = {50, 7000, 30, 4100, 9, 300, 64},
             .kv_heads = 2,
             .group_heads = 2,
             .causal = true,
             .holes = true});
  cpu::set_threads(1);
  call.run(Device{});
  EXPECT_TRUE(matches_reference(call));
  const auto expected = std::pair{call.out.bytes(), call.lse.bytes()};
  cpu::set_threads(4);
  call.run(Device{});
  EXPECT_TRUE(std::pair(call.out.bytes(), call.lse.bytes()) == expected);
}

// The threads decide how many rows a task has, and whether its segments are shared out.
TEST_P(CpuKernels, AttentionsBitsDoNotDependOnThreads) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const auto& [queries, keys] : {std::pair{2, 4500}, std::pair{90, 130}}) {
      Call call({.key = {.dtype = dtype, .head_dim = 16, .value_dim = 64, .mask_function = true},
                 .queries = {queries},
                 .keys = {keys},
                 .group_heads = 3,
                 .causal = true,
                 .sink = true,
                 .masking = Masking::kBlocks,
                 .block = {.rows = 64, .columns = 16}});
      cpu::set_threads(1);
      call.run(Device{});
      EXPECT_TRUE(matches_reference(call));
      const auto expected = std::pair{call.out.bytes(), call.lse.bytes()};
      cpu::set_threads(5);
      call.run(Device{});
      EXPECT_TRUE(std::pair(call.out.bytes(), call.lse.bytes()) == expected) << keys << " keys";
    }
  }
}

}  // namespace
}  // namespace sparsetile::test::attn
