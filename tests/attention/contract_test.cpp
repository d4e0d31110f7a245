// What the contract promises beyond random calls, and inputs that broke other libraries.

#include <gtest/gtest.h>

#include <algorithm>

#include "attention/call.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test::attn {
namespace {

using AttentionContract = BackendTest;

Case with_blocks(const Key& key, std::int64_t queries, std::int64_t keys, BlockSize block = {}) {
  Case spec = plain_case(key, queries, keys);
  spec.masking = Masking::kBlocks;
  spec.block = block;
  return spec;
}

TEST_P(AttentionContract, ABlockThatTheListsLeaveOutIsMasked) {
  Call call(with_blocks(kSmall, 130, 300));
  call.blocks = {2, 0, 1, 0, 1, 0};
  call.run(device());
  EXPECT_TRUE(matches_reference(call));
  call.blocks[1] = 2;
  EXPECT_FALSE(matches_reference(call));
}

TEST_P(AttentionContract, RowsOfBlocksMayBeEmpty) {
  using Blocks = std::vector<std::int8_t>;
  for (const Blocks& blocks : {Blocks{0, 2, 2}, Blocks{2, 2, 0}, Blocks{0, 0, 0}}) {
    for (const bool ragged : {false, true}) {
      Case spec = with_blocks(kSmall, 300, 100);
      spec.ragged = ragged;
      Call call(spec);
      call.blocks = blocks;
      call.run(device());
      EXPECT_TRUE(matches_reference(call));
      EXPECT_EQ(call.lse.get(blocks[0] == 0 ? 0 : 299), -kInfinity);
    }
  }
}

TEST_P(AttentionContract, EveryBlockSize) {
  for (const BlockSize block : {BlockSize{16, 16}, {32, 32}, {64, 64}, {256, 128}, {16, 256}}) {
    Case spec = with_blocks(kMasked, 270, 300, block);
    EXPECT_TRUE(is_right(spec, device()));
    spec.masking = Masking::kBuilt;
    EXPECT_TRUE(is_right(spec, device()));
    spec.ragged = true;
    spec.queries = {40, 130};
    spec.keys = {140, 70};
    EXPECT_TRUE(is_right(spec, device()));
  }
}

TEST_P(AttentionContract, HeadsThatShareAMaskFunctionShareTiles) {
  constexpr std::int64_t kWindow = 37;
  for (const std::int64_t heads : {2, 3, 4, 5, 8, 17}) {
    Call call({.key = kSmall,
               .ragged = true,
               .queries = {1, 3, heads < 5 ? 70 : 21},
               .keys = {300, 130, 170},
               .group_heads = heads,
               .window = kWindow});
    Arguments arguments = call.arguments(device());
    arguments.options.window.reset();
    arguments.options.mask = masks::sliding_window(kWindow);
    call.run(arguments);
    EXPECT_TRUE(matches_reference(call)) << heads;
  }
}

TEST_P(AttentionContract, ManyQueriesOverUnalignedKeys) {
  for (const bool ragged : {false, true}) {
    Case spec = plain_case({DType::kBFloat16, 100, 100, false}, 140, 150);
    spec.ragged = ragged;
    spec.padding = 3;
    spec.group_heads = 4;
    spec.qkv_layouts[2] = Layout::kMisaligned;
    EXPECT_TRUE(is_right(spec, device()));
  }
}

TEST_P(AttentionContract, MoreTilesThanProcessors) {
  Case spec = plain_case(kSmall, 5, 40);
  spec.ragged = true;
  spec.queries.assign(3 * processors() + 1, 5);
  spec.keys.assign(spec.queries.size(), 40);
  spec.keys[1] = 700;
  spec.queries[2] = 300;
  spec.kv_heads = 2;
  spec.causal = true;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(AttentionContract, DecodeWithManyHeadsAGroup) {
  for (const std::int64_t heads : {8, 12, 130}) {
    Case spec = plain_case(kMasked, heads == 12 ? 3 : 1, 600);
    spec.group_heads = heads;
    spec.causal = true;
    EXPECT_TRUE(is_right(spec, device()));
  }
}

// Outside Hopper, a block holds only some of such a tile's rows at a time.
TEST_P(AttentionContract, WideHeadsFillWholeTiles) {
  constexpr Key kWide{DType::kBFloat16, 256, 256};
  EXPECT_TRUE(is_right(with_blocks(kWide, 200, 100, {16, 32}), device()));
  Case few_queries = plain_case(kWide, 5, 700);
  few_queries.group_heads = 20;
  few_queries.causal = few_queries.sink = true;
  EXPECT_TRUE(is_right(few_queries, device()));
}

TEST_P(AttentionContract, ALongRowOfBlocks) {
  Case spec = with_blocks(kSmall, 20, 9000, {16, 16});
  spec.visited_eighths = 1;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(AttentionContract, BlocksMayLieFarApart) {
  constexpr std::int64_t kColumns = 2500;
  Call call(with_blocks(kSmall, 20, kColumns * 16, {16, 16}));
  call.blocks.assign(2 * kColumns, 0);
  // The second row of blocks has some of its own, in the first one's gaps.
  for (const std::int64_t block : {3, 700, 2499, 2500 + 1100, 2500 + 2300}) call.blocks[block] = 2;
  call.run(device());
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(AttentionContract, NoQueriesOrNoKeys) {
  for (const bool ragged : {false, true}) {
    for (const Key& key : {kSmall, kMasked}) {
      for (const auto& [queries, keys] : {std::pair{0, 9}, {9, 0}, {0, 0}}) {
        Case spec = plain_case(key, queries, keys);
        spec.ragged = ragged;
        spec.sink = ragged;
        EXPECT_TRUE(is_right(spec, device()));
      }
    }
  }
}

TEST_P(AttentionContract, ARaggedBatchOfNoSequencesIsAllPadding) {
  Case spec = plain_case(kSmall, 9, 9);
  spec.ragged = true;
  Call call(spec);
  Arguments arguments = call.arguments(device());
  arguments.options.q_starts->shape = arguments.options.kv_starts->shape = {1};
  call.run(arguments);
  for (std::int64_t row = 0; row < 9; ++row) {
    EXPECT_EQ(call.lse.get(row), -kInfinity);
    EXPECT_EQ(call.out.row(row), std::vector<float>(64));
  }
}

TEST_P(AttentionContract, TheSameCallGivesTheSameBits) {
  Call call(random_case(kMasked, 7));
  call.run(device());
  const auto out = call.out.bytes();
  const auto lse = call.lse.bytes();
  call.run(device());
  EXPECT_TRUE(call.out.bytes() == out && call.lse.bytes() == lse);
}

TEST_P(AttentionContract, BatchInvariantRowsAreTheSameInADecodeStep) {
  const Case spec{.key = kSmall,
                  .queries = {150, 150},
                  .keys = {400, 400},
                  .group_heads = 2,
                  .window = 300,
                  .batch_invariant = true};
  Call call(spec);
  call.run(device());
  for (const std::int64_t query : {0, 77, 149}) {
    const std::int64_t row = (150 + query) * 2 + 1;
    Call step(spec);
    Arguments alone = step.arguments(device());
    for (Tensor* tensor : {&alone.q, &alone.result.out, &alone.result.lse}) {
      *tensor = slice(slice(*tensor, 0, 1), 1, query);
    }
    for (Tensor* tensor : {&alone.k, &alone.v}) {
      *tensor = slice(*tensor, 0, 1);
      tensor->shape[1] = 251 + query;
    }
    step.run(alone);
    EXPECT_EQ(step.out.row(row), call.out.row(row)) << query;
    EXPECT_EQ(step.lse.get(row), call.lse.get(row)) << query;
  }
}

TEST_P(AttentionContract, CheckingRefusesWhatWouldBeClamped) {
  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  const auto refused = [&](Call& call, std::string_view text) {
    return refuses<InvalidArgument>([&] { call.run(device()); }, "attention", text);
  };
  Case spec{.key = kSmall, .queries = {4, 4}, .keys = {9, 5}};
  EXPECT_TRUE(is_right(spec, device()));
  Call dense(spec);
  dense.kv_lengths.set_integer(1, 10);
  EXPECT_TRUE(refused(dense, "kv_lengths holds 10 at entry 1, expected from 0 to 9"));

  spec.ragged = true;
  EXPECT_TRUE(is_right(spec, device()));
  Call ragged(spec);
  ragged.q_starts.set_integer(2, 3);
  EXPECT_TRUE(refused(ragged, "q_starts holds 3 at entry 2, expected from 4 to 8"));

  spec.masking = Masking::kBlocks;
  Call longer(spec);
  longer.mask_shape.keys = 8;
  EXPECT_TRUE(refused(longer, "but sequence 0 has 4 and 9"));
}

SPARSETILE_TEST_ON(AttentionContract, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::attn
