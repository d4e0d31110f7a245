// The host model has no graphs, so only the tests for a card link this.

#include <gtest/gtest.h>

#include "attention/call.h"
#include "gpu/timing.h"
#include "support/backend.h"
#include "support/workspace.h"

namespace sparsetile::test::attn {
namespace {

using PagedAttentionGraph = BackendTest;

/// Gives a contiguous view on the card the contents of `array`.
void refill(const Tensor& view, const Array& array) {
  const std::vector<unsigned char> bytes = array.bytes();
  gpu::copy_to_device(0, view.data, bytes.data(), bytes.size());
}

TEST_P(PagedAttentionGraph, ReplaysWithOtherLengthsAndTables) {
  for (const Key& key : {kPaged, kPagedScored}) {
    Call call({.key = key,
               .ragged = true,
               .queries = {1, 1, 150},
               .keys = {6000, 6000, 6000},
               .group_heads = 4,
               .causal = true,
               .masking = key.mask_function ? Masking::kFunction : Masking::kNone});
    call.run(device());  // Compiles.
    const Arguments a = call.arguments(device());
    const GuardedWorkspace workspace(attention_workspace_bytes(a.q, a.k, a.v, a.result, a.options));
    const gpu::Stream stream(0);
    const gpu::Graph graph(stream, [&](void* captured) {
      Context context = workspace.context();
      context.stream = captured;
      attention(a.q, a.k, a.v, a.result, a.options, context);
    });

    Random random(1);
    for (const std::int64_t most_queries : {1, 50, 4, 1}) {
      for (std::int64_t b = 0; b < 3; ++b) {
        const std::int64_t queries = random.between(1, most_queries);
        call.q_starts.set_integer(b + 1, call.q_starts.get_integer(b) + queries);
        call.kv_lengths.set_integer(b, random.between(0, random.pick({100, 6000})));
      }
      call.block_table.set_integer(0, call.block_table.get_integer(random.between(1, 1000)));
      refill(*a.options.q_starts, call.q_starts);
      refill(*a.options.kv_lengths, call.kv_lengths);
      refill(*a.options.block_table, call.block_table);
      graph.replay(stream);
      call.out.fetch();
      call.lse.fetch();
      EXPECT_TRUE(matches_reference(call));
    }
  }
}

SPARSETILE_TEST_ON(PagedAttentionGraph, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::attn
