// sparse_mla and dense_mla over pages, against the reference.

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>

#include "core/tensor.h"
#include "mla/paged_call.h"
#include "support/backend.h"
#include "support/kernel_variants.h"

namespace sparsetile::test {
namespace {

using PagedMla = BackendTest;
using enum Addressing;
using enum PageFormat;

constexpr DType kBFloat16 = DType::kBFloat16;
constexpr std::initializer_list<Addressing> kPagedForms{kSlots, kTable, kDense};

PagedCase case_of(PageFormat format, int heads, Addressing addressing) {
  return plain_paged_case({kBFloat16, format == kFp8V4 ? 512 : 576, 512, heads, true, format},
                          addressing);
}

/// dense_mla has one source, so mixed formats would add a compile key for it.
bool takes(const mla::Variant& variant, Addressing addressing) {
  return addressing != kDense || variant.format == variant.extra_format;
}

TEST_P(PagedMla, PlainCalls) {
  for (const mla::Variant& variant : kPagedVariants) {
    for (const Addressing addressing : kPagedForms) {
      if (!takes(variant, addressing)) continue;
      EXPECT_TRUE(is_right(plain_paged_case(variant, addressing), device()));
    }
  }
}

TEST_P(PagedMla, RandomCalls) {
  std::uint64_t seed = 0;
  for (const mla::Variant& variant : kPagedVariants) {
    for (const Addressing addressing : kPagedForms) {
      for (int i = 0; takes(variant, addressing) && i < seeds(1, 6) && !HasFailure(); ++i) {
        EXPECT_TRUE(is_right(random_paged_case(variant, addressing, ++seed), device()));
      }
    }
  }
}

TEST_P(PagedMla, FewQueriesWithLongLists) {
  std::uint64_t seed = 1000;
  for (const mla::Variant& variant : kPagedVariants) {
    for (int i = 0; i < seeds(1, 3) && !HasFailure(); ++i) {
      Addressing addressing = kPagedForms.begin()[++seed % kPagedForms.size()];
      if (!takes(variant, addressing)) addressing = kTable;
      PagedCase spec = random_paged_case(variant, addressing, seed);
      Random random(seed);
      if (spec.q_starts.empty()) {
        spec.queries.queries = 1;
      } else {
        spec.make_ragged({1, 0, random.between(0, 2)}, random.between(0, 1));
      }
      spec.source.tokens = spec.source.picks = random.between(600, seeds(900, 4500));
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(PagedMla, CrowdOfRaggedQueries) {
  std::uint64_t seed = 2000;
  for (const auto& [format, heads] : {std::pair{kPlain, 16}, {kFp8V32, 16}, {kFp8V4, 64}}) {
    for (const Addressing addressing : kPagedForms) {
      PagedCase spec = case_of(format, heads, addressing);
      spec.queries.seed = ++seed;
      spec.queries.causal = addressing != kSlots;
      spec.source.tokens = 100;
      spec.make_ragged({processors() * 64 / heads + 3, 1, 0, 7, 1}, 2);
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(PagedMla, NeedsNoPadding) {
  const auto check = [](PageFormat format, int heads, std::int64_t picks) {
    PagedCase spec = case_of(format, heads, kSlots);
    spec.queries.batch = 1;
    spec.source.picks = picks;
    EXPECT_TRUE(is_right(spec, device()));
  };
  for (const int heads : {1, 4, 8}) check(kFp8V4, heads, 100);
  for (const int heads : {12, 48, 96, 128}) check(kFp8V32, heads, 100);
  check(kPlain, 20, 100);
  for (const int picks : {1, 2049}) check(kFp8V32, 12, picks);
}

TEST_P(PagedMla, TakesSpeculativeTokensAndAnyPageSize) {
  for (const PageFormat format : {kPlain, kFp8V32}) {
    for (const auto& [steps, page_size] : {std::pair{3, 1}, {5, 16}, {3, 256}}) {
      for (const Addressing addressing : {kTable, kDense}) {
        PagedCase spec = case_of(format, 16, addressing);
        spec.queries.queries = steps;
        spec.queries.causal = true;
        spec.source.pool.page_size = page_size;
        spec.source.tokens = 70;
        EXPECT_TRUE(is_right(spec, device()));
      }
    }
  }
}

TEST_P(PagedMla, WindowSlotsAndCompressedPositionsShareASoftmax) {
  for (const int heads : {8, 64}) {
    PagedCase spec = case_of(kFp8V4, heads, kSlots);
    spec.queries.causal = true;
    spec.queries.sink_dtype = DType::kFloat32;
    spec.make_ragged({3, 1}, 0);
    spec.q_offset = 201;
    spec.extra = spec.source;
    spec.extra->addressing = kTable;
    spec.extra->pool.page_size = 2;
    spec.extra->tokens = 64;
    spec.extra->kv_stride = 4;
    EXPECT_TRUE(is_right(spec, device()));
  }
}

TEST_P(PagedMla, RaggedRowsOverATensor) {
  PagedCase spec = case_of(kPlain, 16, kTensor);
  spec.queries.causal = true;
  spec.make_ragged({2, 0, 3}, 1);
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(PagedMla, AnyStartsFollowOneRule) {
  using Limits = std::numeric_limits<std::int64_t>;
  const std::vector<std::vector<std::int64_t>> all_starts{
      {0}, {4, 1, 3, 6}, {-5, 2, 100}, {Limits::min(), 3, 1, Limits::max()}, {6, 0}};
  for (const std::vector<std::int64_t>& starts : all_starts) {
    for (const Addressing addressing : {kTable, kDense}) {
      PagedCase spec = case_of(kFp8V32, 16, addressing);
      spec.queries.causal = true;
      spec.source.tokens = 64;
      spec.make_ragged({}, 6);
      spec.q_starts = starts;
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(PagedMla, NoTokensOrNoPicksGiveEmptyRows) {
  for (const Addressing addressing : kPagedForms) {
    PagedCase spec = case_of(kFp8V32, 16, addressing);
    spec.source.tokens = 0;
    EXPECT_TRUE(is_right(spec, device()));

    PagedCall call(spec);
    PagedArguments no_pages = call.arguments(device());
    std::get<Pages>(no_pages.kv).data.shape[0] = 0;
    std::get<Pages>(no_pages.kv).data.data = nullptr;
    call.run(no_pages);
    EXPECT_TRUE(matches_reference(call));
  }
  PagedCase spec = case_of(kFp8V32, 16, kSlots);
  spec.extra = spec.source;
  spec.source.picks = 0;
  EXPECT_TRUE(is_right(spec, device()));
  spec.queries.batch = 0;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(PagedMla, CacheOver4GiB) {
  constexpr std::int64_t kBytes = 4'400'000'000;
  const auto on_cpu = std::make_unique_for_overwrite<std::byte[]>(on_gpu() ? 0 : kBytes);
  const gpu::Buffer buffer = on_gpu() ? gpu::Buffer(0, kBytes) : gpu::Buffer();
  auto* memory = on_gpu() ? static_cast<std::byte*>(buffer.data()) : on_cpu.get();
  for (const Addressing addressing : kPagedForms) {
    PagedCall call(case_of(kFp8V32, 16, addressing));
    SourceArrays& source = call.sources.front();
    const std::vector<unsigned char>& used = source.pool.memory();
    const std::int64_t page = page_bytes(kFp8V32, 64);
    const std::int64_t skipped = (kBytes - std::ssize(used)) / page;
    if (on_gpu()) {
      gpu::copy_to_device(0, memory + skipped * page, used.data(), used.size());
    } else {
      std::memcpy(memory + skipped * page, used.data(), used.size());
    }
    const auto move_by = [&](std::int64_t pages) {
      Array& named = addressing == kSlots ? source.indices : source.table;
      for (std::int64_t i = 0; i < named.size(); ++i) {
        named.set_integer(i, named.get_integer(i) + pages * (addressing == kSlots ? 64 : 1));
      }
    };
    move_by(skipped);
    PagedArguments arguments = call.arguments(device());
    Tensor& data = std::get<Pages>(arguments.kv).data;
    data.data = memory;
    data.shape[0] += skipped;
    call.run(arguments);
    move_by(-skipped);
    EXPECT_TRUE(matches_reference(call));
  }
}

/// The bits of one query's `out` and `lse`.
std::vector<unsigned char> query_bits(const PagedCall& call, std::int64_t row) {
  std::vector<unsigned char> bits;
  for (const Array* result : {&call.queries.out, &call.queries.lse}) {
    const std::vector<unsigned char> all = result->bytes();
    const std::int64_t size = std::ssize(all) / (result->shape()[0] * result->shape()[1]);
    bits.insert(bits.end(), all.begin() + row * size, all.begin() + (row + 1) * size);
  }
  return bits;
}

/// Runs the last query of a sequence by itself, as a decode step.
void run_alone(PagedCall& call, Device device, std::int64_t sequence, std::int64_t count,
               std::int64_t row) {
  PagedArguments in = call.arguments(device);
  const std::int64_t rows = call.spec.queries.queries;
  for (Tensor* tensor : {&in.q, &in.indices, &in.result.out, &in.result.lse}) {
    if (in.options.q_starts) *tensor = with_unit_axis(*tensor, 0);
    *tensor = slice(slice(*tensor, 0, row / rows), 1, row % rows);
  }
  in.options.q_starts.reset();
  in.options.q_offset = call.q_offsets.get_integer(sequence) + count - 1;
  for (std::optional<Tensor>* tensor : {&in.options.block_table, &in.kv_lengths}) {
    if (*tensor) *tensor = slice(**tensor, 0, sequence);
  }
  call.run(in);
}

TEST_P(PagedMla, BatchInvariantRowsKeepTheirBits) {
  for (const auto& [format, heads] : {std::pair{kPlain, 16}, {kFp8V32, 16}, {kFp8V32, 64}}) {
    for (const Addressing addressing : {kTable, kDense}) {
      for (const bool prefill : {false, true}) {
        PagedCase spec = case_of(format, heads, addressing);
        spec.queries.causal = spec.queries.batch_invariant = true;
        spec.queries.batch = seeds(5, 64);
        spec.source.tokens = spec.source.picks = seeds(300, 600);
        const std::int64_t count = prefill ? seeds(5, 40) : 1;
        if (prefill) spec.make_ragged({count, 1}, 1);
        PagedCall call(spec);
        call.q_offsets.set_integer(0, spec.source.tokens - count);
        call.run(device());
        ASSERT_TRUE(matches_reference(call));
        const auto together = query_bits(call, count - 1);
        run_alone(call, device(), 0, count, count - 1);
        EXPECT_TRUE(query_bits(call, count - 1) == together) << to_string(spec);
      }
    }
  }
}

TEST_P(PagedMla, SameCallSameBits) {
  for (const int heads : {16, 128}) {
    PagedCase spec = case_of(kFp8V32, heads, kSlots);
    spec.queries.batch = 1;
    spec.source.picks = 700;
    PagedCall call(spec);
    call.run(device());
    const auto first = query_bits(call, 0);
    call.run(device());
    EXPECT_TRUE(query_bits(call, 0) == first) << heads << " heads";
  }
}

// Float16 and 128 heads, with queries that start partway through a sequence. Only a card has time
// for all of them.
TEST_P(PagedMla, LongCausalChunks) {
  struct Shape {
    std::int64_t queries, keys, picks, kv_stride;
  };
  for (const Shape& shape :
       {Shape{1024, 2048, 2048, 1}, {512, 4096, 1024, 1}, {512, 512, 256, 4}}) {
    PagedCase spec = plain_paged_case({DType::kFloat16, 576, 512, 128}, kTable);
    const bool whole = on_gpu() && seeds(0, 1) == 1;
    spec.queries.batch = 1;
    spec.queries.queries = whole ? shape.queries : 2;
    spec.queries.causal = true;
    spec.q_offset = shape.queries;
    spec.source.tokens = shape.keys;
    spec.source.picks = shape.picks;
    spec.source.kv_stride = shape.kv_stride;
    EXPECT_TRUE(is_right(spec, device()));
  }
}

SPARSETILE_TEST_ON(PagedMla, Backend::kCpu, Backend::kGpu);

using PagedMlaAnyType = BackendTest;

TEST_P(PagedMlaAnyType, RandomCalls) {
  const std::vector<mla::Variant> variants{{DType::kFloat32, 576, 512, 8, true, kFp8V32, kPlain},
                                           {DType::kFloat32, 512, 100, 8, false, kFp8V4},
                                           {DType::kFloat16, 512, 512, 8, false, kPlain, kFp8V4},
                                           {DType::kFloat32, 37, 20, 64, false}};
  std::uint64_t seed = 3000;
  for (const mla::Variant& variant : variants) {
    for (const Addressing addressing : kPagedForms) {
      for (int i = 0; i < 4; ++i) {
        EXPECT_TRUE(is_right(random_paged_case(variant, addressing, ++seed), device()));
      }
    }
  }
}

SPARSETILE_TEST_ON(PagedMlaAnyType, Backend::kCpu);

}  // namespace
}  // namespace sparsetile::test
