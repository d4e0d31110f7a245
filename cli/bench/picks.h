#pragma once

#include <cstdint>
#include <vector>

namespace sparsetile::cli {

/// The last `queries` queries of a causal sequence of `keys` tokens, each with a list of `picks`.
struct PickShape {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t picks = 0;

  std::int64_t visible_keys(std::int64_t query) const { return keys - queries + query + 1; }
};

/// `[queries, picks]`: each query's top visible keys by a normal score, best first, then -1.
/// `common_variance` is the share of the score's variance that all queries have in common.
std::vector<std::int32_t> make_picks(const PickShape& shape, double common_variance,
                                     std::uint64_t seed);

}  // namespace sparsetile::cli
