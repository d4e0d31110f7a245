#pragma once

// Each of these makes the call that its seed decides, on the CPU and on this thread's stream.

#include <cstdint>

#include "stress/agreement.h"

namespace sparsetile::test::stress {

Verdict try_sparse_mla(std::uint64_t seed);
Verdict try_paged_mla(std::uint64_t seed);
Verdict try_dense_mla(std::uint64_t seed);
/// Dense or ragged.
Verdict try_attention(std::uint64_t seed);
Verdict try_paged_attention(std::uint64_t seed);
Verdict try_block_mask(std::uint64_t seed);
/// A few operations on one cache.
Verdict try_kv_cache(std::uint64_t seed);

/// A write, then a read.
Verdict try_pages(std::uint64_t seed);
Verdict try_merge_states(std::uint64_t seed);
/// index_scores, then select_tokens.
Verdict try_indexer(std::uint64_t seed);
Verdict try_top_k(std::uint64_t seed);
Verdict try_rope(std::uint64_t seed);
Verdict try_reduce_rows(std::uint64_t seed);
/// A dispatch and a combine on each rank of a group.
Verdict try_moe_layer(std::uint64_t seed);

}  // namespace sparsetile::test::stress
