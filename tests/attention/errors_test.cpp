// Bad calls get an error that says what to change, and write nothing.

#include <gtest/gtest.h>

#include <functional>

#include "attention/call.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test::attn {
namespace {

using Change = std::function<void(Arguments&)>;

constexpr Device kCard{DeviceType::kCuda, 0};

/// Spoils a right call: 2 sequences of 5 queries and 7 keys, with 4 and 2 heads.
template <class ErrorType = InvalidArgument>
void expect_refusal(std::string_view text, const Change& change, bool ragged = false,
                    Storage storage = Storage::kRows) {
  Call call({.key = kScored.in(storage),
             .ragged = ragged,
             .queries = {5, 5},
             .keys = {7, 7},
             .kv_heads = 2,
             .group_heads = 2,
             .sink = true,
             .masking = Masking::kBuilt});
  Arguments a = call.arguments({});
  change(a);
  EXPECT_TRUE(refuses<ErrorType>([&] { attention(a.q, a.k, a.v, a.result, a.options); },
                                 "attention", text));
  EXPECT_TRUE(call.out.is_all_poison() && call.lse.is_all_poison()) << text;
}

BlockMask& mask_of(Arguments& a) { return std::get<BlockMask>(a.options.mask); }

void reshape(BlockMask& mask, std::int64_t batch, std::int64_t heads) {
  mask.shape.batch = batch;
  mask.shape.heads = heads;
  mask.lists.shape = {block_mask_words(mask.shape)};
}

TEST(AttentionErrors, ShapesAndTypes) {
  expect_refusal("q is int32", [](Arguments& a) { a.q.dtype = DType::kInt32; });
  expect_refusal("v is bfloat16, expected float16",
                 [](Arguments& a) { a.v.dtype = DType::kBFloat16; });
  expect_refusal("k is on cuda:0", [](Arguments& a) { a.k.device = kCard; });
  expect_refusal("expected [B, Lkv, Hkv, D]", [](Arguments& a) { a.k = without_axis(a.k, 0); });
  expect_refusal("has batch size 1, expected 2", [](Arguments& a) { a.k.shape[0] = 1; });
  expect_refusal("has head size 32, expected 64", [](Arguments& a) { a.k.shape[3] = 32; });
  expect_refusal(
      "has length 13, expected 14", [](Arguments& a) { a.v.shape[0] = 13; }, true);
  expect_refusal("expected a divisor of q's 3", [](Arguments& a) { a.q.shape[2] = 3; });
  expect_refusal("v has head size 0", [](Arguments& a) { a.v.shape[3] = 0; });
  expect_refusal<Unsupported>("at most 576", [](Arguments& a) { a.v.shape[3] = 577; });
  expect_refusal("out has shape", [](Arguments& a) { a.result.out.shape[3] = 8; });
  expect_refusal("lse is float16", [](Arguments& a) { a.result.lse.dtype = DType::kFloat16; });
  expect_refusal("out overlaps q", [](Arguments& a) { a.result.out = a.q; });
  expect_refusal("v has null data", [](Arguments& a) { a.v.data = nullptr; });
}

TEST(AttentionErrors, Options) {
  expect_refusal("window is 0", [](Arguments& a) { a.options.window = 0; });
  expect_refusal("scale is nan", [](Arguments& a) { a.options.scale = kNaN; });
  expect_refusal("softcap is 0", [](Arguments& a) { a.options.softcap = 0; });
  expect_refusal("sink has shape [3]", [](Arguments& a) { a.options.sink->shape = {3}; });
  expect_refusal<Unsupported>("q_offset is", [](Arguments& a) { a.options.q_offset = INT64_MIN; });
  expect_refusal("q_offset is", [](Arguments& a) { a.options.q_offset = *a.options.sink; });
}

TEST(AttentionErrors, Forms) {
  expect_refusal("expected a flat q", [](Arguments& a) { a.options.q_starts = a.options.sink; });
  expect_refusal(
      "kv_starts is not given", [](Arguments& a) { a.options.kv_starts = {}; }, true);
  expect_refusal(
      "kv_starts has shape [2], expected [3]",
      [](Arguments& a) { a.options.kv_starts->shape = {2}; }, true);
  expect_refusal(
      "expected [B + 1]", [](Arguments& a) { a.options.q_starts->shape = {0}; }, true);
  expect_refusal(
      "expected only one", [](Arguments& a) { a.options.kv_lengths = a.options.kv_starts; }, true);
}

TEST(AttentionErrors, Pages) {
  const auto refused = [](std::string_view text, const Change& change) {
    expect_refusal(text, change, true, Storage::kE4m3Pages);
  };
  refused("kv_lengths is not given", [](Arguments& a) { a.options.kv_lengths = {}; });
  refused("expected kv_lengths instead",
          [](Arguments& a) { a.options.kv_starts = a.options.q_starts; });
  refused("q_starts is not given", [](Arguments& a) { a.options.q_starts = {}; });
  refused("expected [2, P]", [](Arguments& a) { a.options.block_table->shape[0] = 1; });
  refused("block_table is float32",
          [](Arguments& a) { a.options.block_table->dtype = DType::kFloat32; });
  refused("expected [num_pages, page_size, Hkv, D]",
          [](Arguments& a) { a.k = without_axis(a.k, 0); });
  refused("has page size 8, expected 16", [](Arguments& a) { a.v.shape[1] = 8; });
  refused("has page size 0", [](Arguments& a) { a.k.shape[1] = a.v.shape[1] = 0; });
  refused("v is float16", [](Arguments& a) { a.v.dtype = DType::kFloat16; });
  refused("only pages, with a block_table", [](Arguments& a) { a.options.block_table = {}; });
  refused("v_scale has shape [4], expected one number or [2]",
          [](Arguments& a) { a.options.v_scale = a.options.sink; });
  expect_refusal(
      "k_scale is given with k and v of float16",
      [](Arguments& a) { a.options.k_scale = a.options.sink; }, false, Storage::kPages);
  expect_refusal<Unsupported>(
      "pages of 16 keys a sequence",
      [](Arguments& a) { a.options.block_table->shape[1] = 1 << 25; }, false, Storage::kPages);
}

TEST(AttentionErrors, AMaskForAnotherCall) {
  expect_refusal("built for 5 queries and 8 keys, but the call has 5 and 7: build it again",
                 [](Arguments& a) { mask_of(a).shape.keys = 8; });
  expect_refusal("built for 2 query heads, but the call has 4: build it again with H=4",
                 [](Arguments& a) { reshape(mask_of(a), 2, 2); });
  expect_refusal("built for 3 sequences, but the call has 2: build it again with B=2",
                 [](Arguments& a) { reshape(mask_of(a), 3, 4); });
  expect_refusal("its function reads h: build it again with H=4",
                 [](Arguments& a) { reshape(mask_of(a), 2, 1); });
  expect_refusal("built on cuda:0, but q is on cpu: build it again on cpu",
                 [](Arguments& a) { mask_of(a).lists.device = kCard; });
  expect_refusal("lists has shape", [](Arguments& a) { mask_of(a).lists.shape = {4}; });
}

TEST(AttentionErrors, Tables) {
  const auto with_table = [](Tensor table) {
    return [=](Arguments& a) {
      a.options.score = ScoreFunction("x;h;table 0 1;add 0 2", {&table, 1});
    };
  };
  const float number = 0;
  expect_refusal("a table of the score function is on cuda:0, expected cpu",
                 with_table(Tensor::contiguous(&number, DType::kFloat32, {1}, kCard)));
  expect_refusal("expected something to look up",
                 with_table(Tensor::contiguous(&number, DType::kFloat32, {0})));
}

using AttentionWorkspace = BackendTest;

TEST_P(AttentionWorkspace, MustBeLargeEnough) {
  Call call(plain_case(kMasked, 5, 7));
  const Arguments a = call.arguments(device());
  EXPECT_TRUE(refuses<InvalidArgument>([&] { attention(a.q, a.k, a.v, a.result, a.options); },
                                       "attention", "the workspace has 0 bytes"));
}

SPARSETILE_TEST_ON(AttentionWorkspace, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::attn
