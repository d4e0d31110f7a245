// Single promises of sparse_mla, and inputs of the kinds that break attention kernels.

#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <thread>

#include "core/arithmetic.h"
#include "mla/call.h"
#include "sparsetile/merge.h"
#include "support/accuracy.h"
#include "support/backend.h"
#include "support/kernel_variants.h"

namespace sparsetile::test {
namespace {

/// Over 4 GiB of 16-bit elements, of which only the written rows are ever touched.
class HugeCache {
 public:
  static constexpr std::int64_t kElements = 2'200'000'000;

  explicit HugeCache(Device device) : device_(device) {
    constexpr std::size_t kBytes = kElements * sizeof(std::uint16_t);
    if (device.type == DeviceType::kCpu) {
      on_cpu_ = std::make_unique_for_overwrite<std::byte[]>(kBytes);
    } else {
      on_gpu_ = gpu::Buffer(device.index, kBytes);
    }
  }

  /// Runs a case of one sequence and one group, with its keys as the last of all rows that fit.
  testing::AssertionResult is_right(const Case& spec, std::int64_t stride) {
    const std::int64_t rows = (kElements - spec.head_dim) / stride + 1;
    const std::int64_t first_row = rows - spec.keys;
    Call call(spec);
    Array moved(spec.index_dtype, call.indices.shape(), Layout::kContiguous);
    for (std::int64_t i = 0; i < moved.size(); ++i) {
      const std::int64_t index = call.indices.get_integer(i);
      moved.set_integer(i, index < 0 ? index : first_row + index);
    }
    Arguments arguments = call.arguments(device_);
    arguments.indices = moved.on(device_);
    arguments.kv.data = on_cpu_ ? on_cpu_.get() : on_gpu_.data();
    arguments.kv.shape[1] = rows;
    arguments.kv.strides[1] = stride;
    const std::vector<unsigned char> bytes = call.kv.bytes();
    const std::size_t row_bytes = bytes.size() / spec.keys;
    for (std::int64_t row = 0; row < spec.keys; ++row) {
      write(slice(arguments.kv, 1, first_row + row).data, &bytes[row * row_bytes], row_bytes);
    }
    call.run(arguments);
    return matches_reference(call) << "\nrows " << stride << " elements apart";
  }

 private:
  void write(void* target, const void* source, std::size_t bytes) const {
    if (on_cpu_) {
      std::memcpy(target, source, bytes);
    } else {
      gpu::copy_to_device(device_.index, target, source, bytes);
    }
  }

  Device device_;
  std::unique_ptr<std::byte[]> on_cpu_;
  gpu::Buffer on_gpu_;
};

using SparseMlaContract = BackendTest;

using Bits = std::array<std::vector<unsigned char>, 2>;

Bits result_bits(const Call& call) { return {call.out.bytes(), call.lse.bytes()}; }

/// The bits of one query, numbered across the batch.
Bits query_bits(const Call& call, std::int64_t query) {
  Bits bits = result_bits(call);
  for (std::vector<unsigned char>& bytes : bits) {
    const std::int64_t size = std::ssize(bytes) / (call.spec.batch * call.spec.queries);
    bytes = {bytes.begin() + query * size, bytes.begin() + (query + 1) * size};
  }
  return bits;
}

/// Narrows a batched call to one sequence (axis 0) or to one query of each (axis 1).
void keep_only(Arguments& arguments, int axis, std::int64_t index) {
  SparseMlaResult& result = arguments.result;
  for (Tensor* tensor : {&arguments.q, &arguments.indices, &result.out, &result.lse}) {
    *tensor = slice(*tensor, axis, index);
  }
  if (axis == 0) arguments.kv = slice(arguments.kv, 0, index);
}

// Scores log 1 and log 3 weigh the values 4 and 8 as 1/4 and 3/4.
TEST_P(SparseMlaContract, WorkedExample) {
  Call call({.queries = 1,
             .group_heads = 1,
             .head_dim = 32,
             .value_dim = 32,
             .keys = 3,
             .picks = 3,
             .scale = std::log(3.0F)});
  const auto padded = [](std::vector<float> values) { return values.resize(32), values; };
  call.q.set_row(0, padded({1}));
  call.kv.set_row(1, padded({0, 4}));
  call.kv.set_row(2, padded({1, 8}));
  for (const int entry : {0, 1, 2}) call.indices.set_integer(entry, std::array{2, -1, 1}[entry]);
  call.run(device());
  EXPECT_EQ(call.out.row(0), padded({0.75F, 7}));
  EXPECT_NEAR(call.lse.get(0), std::log(4.0), 1e-3);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(SparseMlaContract, NeedsNoPadding) {
  for (const std::int64_t heads : {1, 4, 8, 12, 20, 48, 96}) {
    for (const std::int64_t picks : {1, 100, 2049}) {
      EXPECT_TRUE(
          is_right({.queries = 1, .group_heads = heads, .keys = 2100, .picks = picks}, device()));
    }
  }
}

TEST_P(SparseMlaContract, ReachesItsLimits) {
  const Case small{.queries = 1, .group_heads = 8, .head_dim = 32, .value_dim = 32};
  Case longest = small;
  longest.picks = mla::kMaxPicks;
  longest.keys = 5000;
  longest.pattern = seeds(1, 2) == 1 ? Picks::kGaps : Picks::kRepeats;
  EXPECT_TRUE(is_right(longest, device()));
  for (const std::int64_t groups : {1, 256}) {
    Case widest = small;
    widest.groups = groups;
    widest.group_heads = mla::kMaxHeads / groups;
    widest.picks = 5;
    EXPECT_TRUE(is_right(widest, device()));
  }
}

TEST_P(SparseMlaContract, AbsentIndexReadsNothingFromRowZero) {
  for (const std::int64_t heads : {16, 64}) {
    Call call({.group_heads = heads, .pattern = Picks::kAbsent, .spare_first_row = true});
    ASSERT_TRUE(std::isnan(call.kv.get(0)));
    call.run(device());
    EXPECT_TRUE(matches_reference(call));
  }
}

TEST_P(SparseMlaContract, TakesSpeculativeTokens) {
  for (const std::int64_t queries : {3, 5}) {
    EXPECT_TRUE(is_right({.batch = 3, .queries = queries, .keys = 72, .causal = true}, device()));
  }
}

TEST_P(SparseMlaContract, NoKeysOrNoPicksGiveEmptyRows) {
  for (const std::int64_t heads : {16, 64}) {
    for (std::uint64_t seed = 0; seed < 6; ++seed) {
      Case spec = random_case({.group_heads = static_cast<int>(heads)}, seed);
      if (seed % 3 != 0) spec.keys = 0;
      if (seed % 3 != 1) spec.picks = 0;
      spec.pattern = Picks::kDistinct;
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(SparseMlaContract, EmptyBatchesWork) {
  EXPECT_TRUE(is_right({.batch = 0, .lengths_dtype = DType::kInt32}, device()));
  EXPECT_TRUE(is_right({.queries = 0, .omit_batch = true, .causal = true}, device()));
  EXPECT_TRUE(is_right({.group_heads = 0, .sink_dtype = DType::kFloat32}, device()));
}

TEST_P(SparseMlaContract, OffsetTensorMayHoldOneNumber) {
  Call call({.batch = 2, .causal = true, .offset = Offset::kNumber});
  call.q_offset = 120;
  Array offset(DType::kInt32, {}, Layout::kContiguous);
  offset.set_integer(0, 120);
  Arguments arguments = call.arguments(device());
  arguments.options.q_offset = offset.on(device());
  call.run(arguments);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(SparseMlaContract, CacheOver4GiB) {
  HugeCache cache(device());
  for (const std::int64_t heads : {16, 64}) {
    Case spec{.group_heads = heads, .keys = 64, .picks = 60, .spare_first_row = false};
    EXPECT_TRUE(cache.is_right(spec, spec.head_dim));
    // So few rows let neighbouring queries share their gathers.
    spec.queries = processors() * tile_queries(spec);
    EXPECT_TRUE(cache.is_right(spec, HugeCache::kElements / spec.keys));
  }
  // A stride that 32 bits cannot hold.
  const Case two_rows{
      .head_dim = 96, .value_dim = 64, .keys = 2, .picks = 2, .spare_first_row = false};
  EXPECT_TRUE(cache.is_right(two_rows, HugeCache::kElements - two_rows.head_dim));
}

TEST_P(SparseMlaContract, SameCallSameBits) {
  for (const std::int64_t heads : {16, 64}) {
    Case spec{.group_heads = heads, .keys = 2000, .picks = 100, .pattern = Picks::kMixed};
    spec.queries = 2 * processors() * tile_queries(spec);
    Call call(spec);
    call.run(device());
    ASSERT_TRUE(matches_reference(call));
    const Bits first = result_bits(call);
    for (int again = 0; again < seeds(1, 3); ++again) {
      call.run(device());
      EXPECT_TRUE(result_bits(call) == first) << heads << " heads";
    }
  }
}

TEST_P(SparseMlaContract, BatchInvariantRowsKeepTheirBits) {
  for (const std::int64_t heads : {16, 64}) {
    Case spec{.batch = 64,
              .group_heads = heads,
              .keys = 90,
              .pattern = Picks::kOverlapping,
              .causal = true,
              .batch_invariant = true};
    // Enough that neighbours would share their gathers otherwise.
    spec.queries = ceil_div(processors() * tile_queries(spec), spec.batch) + 1;
    Call call(spec);
    call.run(device());
    ASSERT_TRUE(matches_reference(call));
    constexpr std::int64_t kSequence = 37;
    const std::int64_t last = spec.queries - 1;
    const Bits in_batch = query_bits(call, kSequence * spec.queries + last);

    for (const bool decode : {false, true}) {
      Arguments alone = call.arguments(device());
      keep_only(alone, 0, kSequence);
      if (decode) keep_only(alone, 1, last);
      call.run(alone);
      EXPECT_TRUE(query_bits(call, kSequence * spec.queries + last) == in_batch)
          << heads << " heads, decode " << decode;
    }
  }
}

TEST_P(SparseMlaContract, PartsMergeIntoTheWhole) {
  const Case spec{.seed = 3, .queries = 3, .picks = 100, .sink_dtype = DType::kFloat32};
  std::array calls{Call(spec), Call(spec)};
  std::vector<AttentionState> parts;
  for (Call& call : calls) {
    Arguments half = call.arguments(device());
    if (!parts.empty()) {
      half.indices = slice(half.indices, 3, spec.picks / 2);
      half.options.sink.reset();
    }
    half.indices.shape[3] = spec.picks / 2;
    call.run(half);
    parts.push_back({half.result.out, half.result.lse});
  }
  merge_states(parts, parts[0]);
  calls[0].fetch_results();
  EXPECT_TRUE(matches_reference(calls[0]));
}

TEST_P(SparseMlaContract, CallsFromSeveralThreads) {
  std::vector<std::jthread> threads(4);
  for (std::uint64_t seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::jthread([seed, target = device()] {
      EXPECT_TRUE(is_right(random_case(kMlaVariants[seed], seed), target));
    });
  }
}

SPARSETILE_TEST_ON(SparseMlaContract, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
