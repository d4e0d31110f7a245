#pragma once

#include "moe/layer.h"
#include "moe/split_nodes.h"
#include "support/backend.h"

namespace sparsetile::test {

class GroupTest : public BackendTest {
 protected:
  /// How ranks on the GPU reach other nodes.
  enum class Crossing : std::uint8_t { kMapped, kWholeBuffers, kExactSizes };

  static moe::GroupOptions small_options(std::vector<int> nodes = {}) {
    return {.experts = 9,
            .hidden = 136,
            .top_k = 3,
            .max_tokens = 12,
            .device = device(),
            .nodes = std::move(nodes)};
  }

  static std::vector<Crossing> crossings() {
    if (!on_gpu()) return {Crossing::kMapped};
    return {Crossing::kMapped, Crossing::kWholeBuffers, Crossing::kExactSizes};
  }

  static std::vector<moe::Rank> make_group(int ranks, moe::GroupOptions options,
                                           Crossing crossing = Crossing::kMapped) {
    options.exact = crossing == Crossing::kExactSizes;
    return crossing == Crossing::kMapped ? moe::local_group(ranks, options)
                                         : split_group(ranks, options);
  }

  static void expect_exact(std::vector<moe::Rank>& ranks, const Layer& layer) {
    on_each_rank(ranks, [&](moe::Rank& rank) { EXPECT_TRUE(LayerPass(rank, layer).run()); });
  }
};

}  // namespace sparsetile::test
