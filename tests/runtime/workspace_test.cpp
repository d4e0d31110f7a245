// How scratch grows with a call, on the stand-in driver's H100. Nothing is launched.

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>

#include "sparsetile/attention.h"
#include "sparsetile/indexer.h"
#include "sparsetile/mla.h"

namespace sparsetile {
namespace {

using std::int64_t;

constexpr int64_t kPicks = 2048;
constexpr int64_t kPageSize = 64;

Tensor shaped(const Dims& shape, DType dtype = DType::kBFloat16) {
  return Tensor::contiguous(nullptr, dtype, shape, {DeviceType::kCuda, 0});
}

Tensor integers(const Dims& shape) { return shaped(shape, DType::kInt32); }
Tensor floats(const Dims& shape) { return shaped(shape, DType::kFloat32); }

/// From the usual size on, ten times the queries take at most 11 times the scratch, even with ten
/// times the keys. Smaller calls stay under the 256 MiB that any call may take.
void expect_linear(const std::function<std::size_t(int64_t queries, int64_t keys)>& scratch) {
  for (const int64_t queries : {4096, 5001, 32768}) {
    for (const int64_t keys : {32768, 131072}) {
      const std::size_t usual = scratch(queries, keys);
      EXPECT_LE(scratch(10 * queries, keys), 11 * usual) << queries << " x " << keys;
      EXPECT_LE(scratch(10 * queries, 10 * keys), 11 * usual) << queries << " x " << keys;
    }
  }
  for (const int64_t queries : {1, 10, 100, 1000}) {
    EXPECT_LE(scratch(queries, 1 << 22), 256U << 20) << queries;
  }
}

TEST(ScratchGrowth, SparseMla) {
  for (const int64_t heads : {8, 16, 128}) {
    SCOPED_TRACE(heads);
    expect_linear([&](int64_t queries, int64_t keys) {
      return sparse_mla_workspace_bytes(shaped({queries, heads, 576}), shaped({keys, 576}),
                                        integers({queries, kPicks}),
                                        {shaped({queries, heads, 512}), floats({queries, heads})});
    });
  }
}

TEST(ScratchGrowth, DenseMla) {
  for (const int64_t heads : {16, 128}) {
    SCOPED_TRACE(heads);
    expect_linear([&](int64_t queries, int64_t keys) {
      return dense_mla_workspace_bytes(
          shaped({1, queries, heads, 576}), {shaped({keys / kPageSize, kPageSize, 576})},
          integers({1, keys / kPageSize}), integers({1}),
          {shaped({1, queries, heads, 512}), floats({1, queries, heads})});
    });
  }
}

TEST(ScratchGrowth, AttentionWithAWindow) {
  for (const bool paged : {false, true}) {
    SCOPED_TRACE(paged);
    expect_linear([&](int64_t queries, int64_t keys) {
      const Tensor q = shaped({1, queries, 32, 128});
      const Tensor kv = shaped({paged ? keys / kPageSize : 1, paged ? kPageSize : keys, 8, 128});
      AttentionOptions options{.causal = true, .window = 1024};
      options.kv_lengths = integers({1});
      if (paged) options.block_table = integers({1, keys / kPageSize});
      return attention_workspace_bytes(q, kv, kv, {q, floats({1, queries, 32})}, options);
    });
  }
}

TEST(ScratchGrowth, SelectTokens) {
  expect_linear([](int64_t queries, int64_t keys) {
    return select_tokens_workspace_bytes(shaped({queries, 64, 128}), shaped({keys, 128}),
                                         floats({queries, 64}), kPicks,
                                         integers({queries, kPicks}));
  });
}

TEST(ScratchGrowth, TopK) {
  expect_linear([](int64_t queries, int64_t keys) {
    return top_k_workspace_bytes(floats({queries, keys}), kPicks, integers({queries, kPicks}));
  });
}

}  // namespace
}  // namespace sparsetile
