#include <gtest/gtest.h>

#include <algorithm>

#include "mask/blocks.h"
#include "sparsetile/error.h"
#include "support/backend.h"
#include "support/random.h"

namespace sparsetile::test {
namespace {

using In = const Expression&;
using BlockMaskTest = BackendTest;

std::int64_t random_side(Random& random) { return std::int64_t{16} << random.between(0, 4); }

std::vector<std::int32_t> random_documents(Random& random, std::int64_t count,
                                           std::int64_t length) {
  std::vector<std::int32_t> ids(count);
  for (std::int64_t i = 1; i < count; ++i) {
    ids[i] = random.one_in(length) ? static_cast<std::int32_t>(random.between(0, 3)) : ids[i - 1];
  }
  return ids;
}

TEST_P(BlockMaskTest, ReadyMasksAtAnyShape) {
  for (int seed = 0; seed < seeds(8, 40); ++seed) {
    Random random(seed);
    const MaskShape shape{random.between(1, 2),
                          random.between(1, 3),
                          random.between(1, 300),
                          random.between(1, 700),
                          {random_side(random), random_side(random)}};
    const std::int64_t length = shape.queries + shape.keys;
    const std::vector<std::int32_t> ids = random_documents(random, shape.batch * length, 200);
    const std::vector<std::int64_t> offsets{random.between(0, shape.keys), 0};
    const std::vector<std::int64_t> prefixes{random.between(0, 99), 300};
    const std::int64_t window = random.between(1, 500);
    const PlainArray id_table(ids, DType::kInt32, {shape.batch, length}, device());
    const PlainArray offset_array(offsets, DType::kInt64, {shape.batch}, device());
    const PlainArray prefix_table(prefixes, DType::kInt64, device());
    const MaskFunction function =
        (masks::document(id_table.tensor()) & masks::sliding_window(window)) |
        masks::prefix(prefix_table.tensor());
    const Kinds expected = expected_kinds(shape, [&](auto b, auto, auto q, auto kv) {
      q += offsets[b];
      return kv < prefixes[b] ||
             (ids[b * length + q] == ids[b * length + kv] && kv <= q && kv > q - window);
    });
    ASSERT_EQ(built_kinds(function, shape, device(), offset_array.tensor()), expected)
        << "seed " << seed;
  }
}

TEST_P(BlockMaskTest, TheDefaultOffsetAlignsTheEndsAndIsKept) {
  const MaskShape shape{3, 2, 40, 100, {16, 32}};
  const PlainArray lists = PlainArray::lists(shape, device());
  const BlockMask mask = block_mask(masks::causal(), shape, lists.tensor());
  const Kinds expected =
      expected_kinds(shape, [](auto, auto, auto q, auto kv) { return q + 60 >= kv; });
  EXPECT_EQ(kinds_of(mask), expected);
  EXPECT_EQ(std::get<std::int64_t>(mask.q_offset), 60);
  EXPECT_DOUBLE_EQ(density(mask), 10.0 / 12);
}

TEST_P(BlockMaskTest, OnePairAnywhereMakesItsBlockPartial) {
  // Bounds know nothing of a look-up by both positions, so every block is scanned.
  const MaskShape shape{1, 1, 70, 75, {64, 64}};
  Random random(0);
  for (int trial = 0; trial < seeds(6, 60); ++trial) {
    std::vector<std::uint8_t> pairs(70 * 75, trial % 2);
    pairs[trial < 2 ? 63 * 75 + 32 - trial : random.between(0, 70 * 75 - 1)] ^= 1;
    const PlainArray table(pairs, DType::kBool, {70, 75}, device());
    const MaskFunction function([&](In, In, In q, In kv) { return Table(table.tensor())(q, kv); });
    ASSERT_EQ(built_kinds(function, shape, device(), 0),
              expected_kinds(shape,
                             [&](auto, auto, auto q, auto kv) { return pairs[q * 75 + kv] != 0; }));
  }
}

TEST_P(BlockMaskTest, ADocumentMaskOf131072Tokens) {
  if (seeds(0, 1) == 0) GTEST_SKIP() << "too large for the host model";
  constexpr std::int64_t kTokens = 131072;
  constexpr std::int64_t kSide = kTokens / 128;
  std::vector<std::int32_t> ids(kTokens);
  for (std::int32_t i = 0; i < kTokens; ++i) ids[i] = i / 3000;
  const PlainArray table(ids, DType::kInt32, device());
  const MaskShape shape{1, 1, kTokens, kTokens};
  EXPECT_LT(block_mask_words(shape), kTokens);
  const Kinds kinds =
      built_kinds(masks::document(table.tensor()) & masks::causal(), shape, device());
  Kinds expected(kinds.size());
  for (std::int64_t row = 0; row < kSide; ++row) {
    for (std::int64_t column = 0; column <= row; ++column) {
      const bool full = column < row && ids[column * 128] == ids[row * 128 + 127];
      const bool touches = ids[column * 128 + 127] >= ids[row * 128];
      expected[row * kSide + column] = static_cast<std::int8_t>(full ? 2 : touches);
    }
  }
  EXPECT_TRUE(kinds == expected);
}

TEST_P(BlockMaskTest, FromBlocks) {
  const MaskShape shape{2, 2, 20, 1100, {16, 16}};
  Random random(0);
  Kinds given(element_count(blocks_shape(shape)));
  for (std::int8_t& kind : given) kind = random.pick<std::int8_t>({0, 0, 1, 2, -1});
  const auto check = [&](DType dtype, const std::optional<MaskFunction>& function, std::int8_t two,
                         std::int8_t other) {
    const PlainArray blocks(given, dtype, blocks_shape(shape), device());
    const PlainArray lists = PlainArray::lists(shape, device());
    Kinds expected = given;
    for (std::int8_t& kind : expected) kind = kind == 0 ? kind : kind == 2 ? two : other;
    const BlockMask mask = block_mask_from_blocks(blocks.tensor(), shape, lists.tensor(), function);
    EXPECT_EQ(kinds_of(mask), expected);
    EXPECT_NEAR(density(mask), 1 - static_cast<double>(std::ranges::count(given, 0)) / given.size(),
                1e-12);
  };
  check(DType::kBool, {}, 2, 2);
  check(DType::kBool, masks::causal(), 1, 1);
  check(DType::kInt8, {}, 2, 2);
  check(DType::kInt8, masks::causal(), 2, 1);
}

TEST_P(BlockMaskTest, MayBeEmpty) {
  for (const MaskShape& shape : {MaskShape{0, 1, 5, 5}, {1, 0, 5, 5}, {1, 1, 0, 5}, {1, 1, 5, 0}}) {
    const PlainArray lists = PlainArray::lists(shape, device());
    const BlockMask mask = block_mask(masks::causal(), shape, lists.tensor());
    EXPECT_EQ(density(mask), 0);
    EXPECT_TRUE(kinds_of(mask).empty());
    EXPECT_EQ(to_string(mask).find('\n'), std::string::npos);
  }
}

SPARSETILE_TEST_ON(BlockMaskTest, Backend::kCpu, Backend::kGpu);

TEST(BlockMaskPicture, ShowsTheBlocks) {
  const auto picture = [](const MaskShape& shape) {
    const PlainArray lists = PlainArray::lists(shape, {});
    return to_string(block_mask(masks::causal(), shape, lists.tensor()));
  };
  EXPECT_EQ(picture({1, 1, 384, 384}),
            "BlockMask(B=1, H=1, Lq=384, Lkv=384, block=128x128, density=66.7%, device=cpu)\n"
            "+ . .\n# + .\n# # +\n# full  + partial  . empty");
  const std::string large = picture({1, 2, 16384, 16384});
  EXPECT_EQ(std::ranges::count(large, '\n'), 33);
  EXPECT_TRUE(large.ends_with("a cell is 4 x 4 blocks; sequence 0, head 0"));
}

TEST(BlockMaskErrors, SayWhatWasExpected) {
  const MaskShape shape{1, 1, 100, 300};
  const PlainArray lists = PlainArray::lists(shape, {});
  const auto building = [&](const MaskShape& asked,
                            const MaskFunction& function = masks::causal()) {
    return [=, &lists] { block_mask(function, asked, lists.tensor()); };
  };
  EXPECT_TRUE(refuses<InvalidArgument>(building({1, 1, 100, 300, {48, 128}}), "block_mask",
                                       "block is 48 x 128"));
  EXPECT_TRUE(refuses<InvalidArgument>(building({1, 1, -1, 300}), "block_mask", "-1 queries"));
  EXPECT_TRUE(
      refuses<Unsupported>(building({1, 1, 1, INT64_MAX}), "block_mask", "at most 268435456"));
  EXPECT_TRUE(refuses<Unsupported>(building({1 << 24, 1 << 16, 1 << 28, 1}), "block_mask",
                                   "rows of blocks"));
  EXPECT_TRUE(
      refuses<InvalidArgument>(building({1, 1, 900, 300}), "block_mask", "lists has shape"));
  const Tensor on_card = Tensor::contiguous(&shape, DType::kInt32, {1}, {DeviceType::kCuda, 0});
  EXPECT_TRUE(refuses<InvalidArgument>(building(shape, masks::document(on_card)), "block_mask",
                                       "is on cuda:0, expected cpu"));
  const PlainArray blocks(Kinds(2), DType::kBool, {1, 1, 1, 2}, {});
  EXPECT_TRUE(refuses<InvalidArgument>(
      [&] { block_mask_from_blocks(blocks.tensor(), shape, lists.tensor()); },
      "block_mask_from_blocks", "expected [1, 1, 1, 3]"));
}

}  // namespace
}  // namespace sparsetile::test
