// Attention over pages. Slots past a length, spare pages and the gaps in a view all hold NaN.

#include <gtest/gtest.h>

#include <cstring>
#include <memory>

#include "attention/call.h"
#include "core/arithmetic.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test::attn {
namespace {

using Lengths = std::vector<std::int64_t>;

class PagedAttention : public BackendTest {
 protected:
  static void check(const Key& key, int count) {
    for (int seed = 0; seed < count; ++seed) {
      ASSERT_TRUE(is_right(random_case(key, seed), device()));
    }
  }
};

/// A step of a decoder, with flat queries.
Case step_of(const Key& key, const Lengths& queries, const Lengths& keys) {
  return {.key = key,
          .ragged = true,
          .queries = queries,
          .keys = keys,
          .group_heads = 4,
          .causal = true,
          .masking = key.mask_function ? Masking::kFunction : Masking::kNone};
}

TEST_P(PagedAttention, RandomCalls) { check(kPaged, seeds(12, 80)); }
TEST_P(PagedAttention, RandomCallsOverE4m3) { check(kPagedE4m3, seeds(8, 60)); }
TEST_P(PagedAttention, RandomCallsWithFunctions) { check(kPagedScored, seeds(8, 60)); }
TEST_P(PagedAttention, RandomCallsWithRotation) { check(kPagedRotated, seeds(6, 40)); }
TEST_P(PagedAttention, RandomCallsWithUnalignedRows) { check(kPagedOdd, seeds(3, 30)); }

TEST_P(PagedAttention, EveryPageSizeInBothOrders) {
  for (const std::int64_t page_size : {1, 2, 5, 8, 16, 32, 48, 64, 127, 128, 256, 1000}) {
    Case spec = step_of(kPaged, {1, 40}, {301, 140});
    spec.page_size = page_size;
    spec.kv_heads = 2;
    spec.group_heads = 2;
    for (const bool head_major : {false, true}) {
      spec.head_major = head_major;
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(PagedAttention, PrefillAndDecodeMixInOneCall) {
  Case spec = step_of(kPaged, {1, 150, 0, 1, 4, 33, 1}, {700, 150, 20, 1, 260, 400, 0});
  spec.padding = 5;
  EXPECT_TRUE(is_right(spec, device()));
  spec.window = 100;
  spec.sink = true;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(PagedAttention, EveryGroupSize) {
  for (const std::int64_t heads : {1, 2, 3, 5, 7, 8, 16, 17, 32, 48, 64, 71, 130}) {
    Case spec = step_of(kPaged, {1, 1}, {200, 37});
    spec.ragged = false;
    spec.group_heads = heads;
    spec.sink = true;
    EXPECT_TRUE(is_right(spec, device()));
    spec.ragged = true;
    spec.queries = {3, 5};
    EXPECT_TRUE(is_right(spec, device()));
  }
}

TEST_P(PagedAttention, LongKeysAreSplit) {
  for (const Key& key : {kPaged, kPagedE4m3, kPagedScored}) {
    Case spec = step_of(key, {1}, {seeds(5000, 33'000)});
    spec.ragged = false;
    spec.sink = true;
    EXPECT_TRUE(is_right(spec, device()));
  }
  // Most parts of the short sequences, and of a window, have no keys.
  Case spec = step_of(kPaged, {2, 1, 1, 1}, {seeds(4200, 20'000), 3, 0, 700});
  spec.holes = true;
  EXPECT_TRUE(is_right(spec, device()));
  spec.window = 300;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(PagedAttention, FewTilesAreSplitInOneRound) {
  for (const auto& [blocks_a_tile, first_keys] : {std::pair{2, 900}, {8, 0}}) {
    const std::int64_t sequences = std::max<std::int64_t>(processors() / blocks_a_tile, 1);
    Case spec = step_of(kPaged, Lengths(sequences, 1), {first_keys});
    spec.sink = true;
    for (std::int64_t b = 1; b < sequences; ++b) spec.keys.push_back(b * b * 370 % 1500);
    for (const bool ragged : {false, true}) {
      spec.ragged = ragged;
      spec.padding = ragged ? 0 : 600;
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(PagedAttention, MoreSequencesThanProcessors) {
  Case spec = step_of(kPaged, Lengths(3 * processors() + 1, 1), Lengths(3 * processors() + 1, 40));
  spec.keys[1] = 1500;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(PagedAttention, ATableMayBeFarWiderThanAnySequence) {
  Case spec = step_of(kPaged, {1, 1}, {300, 20});
  spec.ragged = false;
  spec.padding = 1 << 20;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(PagedAttention, ALengthBeyondTheTableIsClamped) {
  Call call(step_of(kPaged, {2, 2}, {64, 64}));
  call.kv_lengths.set_integer(0, 65);
  call.kv_lengths.set_integer(1, INT64_MAX);
  call.run(device());
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(PagedAttention, PagesThatDoNotExistAreMasked) {
  for (const std::int64_t queries : {1, 70}) {
    Call call(step_of(kPaged, {queries, queries}, {400, 400}));
    // Whole tiles, the first among them, and all of the second sequence.
    for (std::int64_t i = 0; i < call.block_table.size(); ++i) {
      if (i < 17 || i >= 24) call.block_table.set_integer(i, i % 2 == 0 ? -1 : call.k.shape()[0]);
    }
    call.run(device());
    EXPECT_TRUE(matches_reference(call));
    EXPECT_EQ(call.lse.get(call.lse.size() - 1), -kInfinity);
  }
}

TEST_P(PagedAttention, NoQueriesNoKeysOrNoPages) {
  for (const auto& [queries, keys] : {std::pair{0, 9}, {9, 0}, {0, 0}}) {
    EXPECT_TRUE(is_right(step_of(kPaged, {queries}, {keys}), device()));
  }
  Call call(step_of(kPaged, {2}, {20}));
  Arguments arguments = call.arguments(device());
  arguments.k.shape[0] = arguments.v.shape[0] = 0;
  call.run(arguments);
  call.kv_lengths.set_integer(0, 0);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(PagedAttention, BlocksThatTheListsLeaveOutAreMasked) {
  using Blocks = std::vector<std::int8_t>;
  for (const Blocks& blocks : {Blocks{0, 0, 2, 0, 1, 2}, Blocks{0, 2, 1, 0, 0, 0}, Blocks(6)}) {
    Call call({.key = kPaged, .queries = {260}, .keys = {200}, .masking = Masking::kBlocks});
    call.blocks = blocks;
    call.run(device());
    EXPECT_TRUE(matches_reference(call));
  }
}

TEST_P(PagedAttention, EveryBlockSize) {
  for (const BlockSize block : {BlockSize{16, 16}, {32, 32}, {64, 64}, {256, 128}}) {
    for (const Masking masking : {Masking::kBlocks, Masking::kBuilt}) {
      Case spec = step_of(kPagedScored, {1, 140}, {300, 270});
      spec.group_heads = 2;
      spec.page_size = 24;
      spec.block = block;
      spec.masking = masking;
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(PagedAttention, TheSameCallGivesTheSameBits) {
  Call call(step_of(kPaged, {1, 1}, {4500, 100}));
  call.run(device());
  const auto first = std::pair{call.out.bytes(), call.lse.bytes()};
  call.run(device());
  EXPECT_TRUE(std::pair(call.out.bytes(), call.lse.bytes()) == first);
}

TEST_P(PagedAttention, BatchInvariantRowsAreTheSameInPrefillAndDecode) {
  constexpr std::int64_t kQueries = 70;
  constexpr std::int64_t kKeys = 2300;
  Case spec = step_of(kPaged, {kQueries, kQueries}, {100, kKeys});
  spec.ragged = false;
  spec.group_heads = 2;
  spec.batch_invariant = true;
  Call prefill(spec);
  prefill.run(device());
  Call decode(spec);
  for (const std::int64_t query : {0, 37, 69}) {
    const std::int64_t keys = kKeys - kQueries + query + 1;
    decode.kv_lengths.set_integer(1, keys);
    Arguments alone = decode.arguments(device());
    for (Tensor* tensor : {&alone.q, &alone.result.out, &alone.result.lse}) {
      *tensor = slice(slice(*tensor, 0, 1), 1, query);
    }
    alone.options.kv_lengths = slice(*alone.options.kv_lengths, 0, 1);
    alone.options.block_table = slice(*alone.options.block_table, 0, 1);
    alone.options.block_table->shape[1] = ceil_div(keys, spec.page_size);
    decode.run(alone);
    const std::int64_t row = (kQueries + query) * 2 + 1;
    EXPECT_EQ(decode.out.row(row), prefill.out.row(row)) << query;
    EXPECT_EQ(decode.lse.get(row), prefill.lse.get(row)) << query;
  }
}

TEST_P(PagedAttention, APoolOfOver2To31Elements) {
  constexpr std::int64_t kBytes = 4'400'000'000;
  const auto on_cpu = std::make_unique_for_overwrite<std::byte[]>(on_gpu() ? 0 : kBytes);
  const gpu::Buffer buffer = on_gpu() ? gpu::Buffer(0, kBytes) : gpu::Buffer();
  auto* memory = on_gpu() ? static_cast<std::byte*>(buffer.data()) : on_cpu.get();
  for (const std::int64_t queries : {1, 70}) {
    Call call(step_of(kPaged, {queries}, {200}));
    const auto used = call.k.size() * size_of(call.k.dtype());
    const std::int64_t page_bytes = used / call.k.shape()[0];
    const std::int64_t skipped = (kBytes - 2 * used) / page_bytes;
    const auto move_by = [&](std::int64_t pages) {
      for (std::int64_t i = 0; i < call.block_table.size(); ++i) {
        call.block_table.set_integer(i, call.block_table.get_integer(i) + pages);
      }
    };
    move_by(skipped);
    Arguments arguments = call.arguments(device());
    // The pools overlap, but for their last pages.
    const auto enlarge = [&](const Array& array, Tensor& pool, std::byte* start) {
      if (on_gpu()) {
        gpu::copy_to_device(0, start + skipped * page_bytes, array.bytes().data(), used);
      } else {
        std::memcpy(start + skipped * page_bytes, array.bytes().data(), used);
      }
      pool.data = start;
      pool.shape[0] += skipped;
    };
    enlarge(call.k, arguments.k, memory);
    enlarge(call.v, arguments.v, memory + used);
    call.run(arguments);
    move_by(-skipped);
    EXPECT_TRUE(matches_reference(call));
  }
}

TEST_P(PagedAttention, CheckingRefusesWhatWouldBeClampedOrMasked) {
  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  Call call(step_of(kPaged, {1, 1}, {40, 10}));
  const auto refused = [&](std::string_view text) {
    return refuses<InvalidArgument>([&] { call.run(device()); }, "attention", text);
  };
  call.block_table.set_integer(1, -1);
  call.block_table.set_integer(4, 99);  // Past the length.
  call.run(device());
  EXPECT_TRUE(matches_reference(call));
  call.block_table.set_integer(3, 6);
  EXPECT_TRUE(refused("block_table holds 6 at entry 0 for sequence 1, expected -1 or one of 6"));
  call.kv_lengths.set_integer(0, 49);
  EXPECT_TRUE(refused("kv_lengths holds 49 at entry 0, expected from 0 to 48"));
}

SPARSETILE_TEST_ON(PagedAttention, Backend::kCpu, Backend::kGpu);

/// Each case of these may compile a kernel, which only a card's tests have time for.
class PagedAttentionSweep : public PagedAttention {
 protected:
  void SetUp() override {
    PagedAttention::SetUp();
    if (!IsSkipped() && seeds(0, 1) == 0) GTEST_SKIP() << "too many kernels for the host model";
  }
};

TEST_P(PagedAttentionSweep, HeadSizesThatBrokeOtherPlanners) {
  for (const std::int64_t size : kAwkwardHeadSizes) {
    const Key key = Key{DType::kBFloat16, size, size}.in(Storage::kPages);
    EXPECT_TRUE(is_right(step_of(key, {67, 1}, {200, 77}), device()));
    EXPECT_TRUE(is_right(step_of(key, {1, 1}, {2500, 77}), device()));
  }
}

TEST_P(PagedAttentionSweep, AnyKey) {
  for (int seed = 0; seed < (on_gpu() ? 8 : 60); ++seed) {
    const Key key = random_key(seed + 100, !on_gpu());
    const Storage storage = seed % 2 == 0 ? Storage::kPages : Storage::kE4m3Pages;
    const bool rotated = seed % 4 >= 2 && key.head_dim > 1;
    EXPECT_TRUE(is_right(random_case(key.in(storage, rotated), seed), device()));
  }
}

SPARSETILE_TEST_ON(PagedAttentionSweep, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::attn
