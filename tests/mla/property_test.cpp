// Seeded random calls against the reference.

#include <algorithm>

#include "mla/call.h"
#include "support/backend.h"
#include "support/kernel_variants.h"

namespace sparsetile::test {
namespace {

class SparseMla : public BackendTest {
 protected:
  /// Runs `count` random cases of each variant, after `adjust(spec, random)`, which may drop one.
  template <class Adjust>
  static void check_variants(std::uint64_t seed, int count, Adjust adjust) {
    for (const mla::Variant& variant : kMlaVariants) {
      for (int i = 0; i < count && !HasFailure(); ++i) {
        Case spec = random_case(variant, ++seed);
        Random random(seed << 32);
        if (adjust(spec, random)) {
          EXPECT_TRUE(is_right(spec, device()));
        }
      }
    }
  }

  /// Gives each multiprocessor more than `rounds` tiles of queries, the last often partly filled.
  static void crowd(Case& spec, Random& random, std::int64_t rounds) {
    spec.batch = std::min<std::int64_t>(spec.batch, 2);
    spec.groups = std::min<std::int64_t>(spec.groups, 3 - spec.batch);
    const std::int64_t tiles = rounds * processors() / (spec.batch * spec.groups) + 1;
    spec.queries = tiles * tile_queries(spec) - random.between(0, tile_queries(spec) - 1);
  }

  static bool can_share(const Case& spec) { return tile_queries(spec) > 1; }

  static void move_the_maximum(Case& spec, Random& random) {
    spec.pattern = Picks::kAscending;
    spec.scores = spec.seed % 2 == 0 ? Scores::kRising : Scores::kJumping;
    spec.scale = spec.scores == Scores::kRising ? random.pick({0.0625F, 0.25F, -0.25F}) : 4.0F;
    spec.picks = random.between(200, 300);
    spec.keys = spec.picks + 20;
    spec.lengths_dtype.reset();
    spec.causal = false;
  }
};

TEST_P(SparseMla, PlainCalls) {
  for (const mla::Variant& variant : kMlaVariants) {
    EXPECT_TRUE(is_right(plain_case(variant), device()));
  }
}

TEST_P(SparseMla, RandomCalls) {
  check_variants(1000, seeds(5, 24), [](Case&, Random&) { return true; });
}

TEST_P(SparseMla, MovingMaximum) {
  check_variants(2000, seeds(2, 4), [](Case& spec, Random& random) {
    spec.batch = spec.groups = spec.queries = 1;
    move_the_maximum(spec, random);
    return true;
  });
}

TEST_P(SparseMla, ListsWithLongGaps) {
  check_variants(3000, seeds(1, 3), [](Case& spec, Random& random) {
    spec.batch = spec.groups = 1;
    spec.pattern = Picks::kGaps;
    spec.picks = random.between(600, 1500);
    return true;
  });
}

TEST_P(SparseMla, CrowdOfLoneQueries) {
  check_variants(4000, 1, [](Case& spec, Random& random) {
    spec.batch = spec.groups = 1;
    spec.queries = (spec.group_heads > 64 ? 2 : 4) * processors() + 1;
    spec.picks = random.between(100, 200);
    spec.pattern = random.pick({Picks::kSomeEmpty, Picks::kAbsent});
    spec.keys = 900;
    spec.batch_invariant = true;
    return true;
  });
}

TEST_P(SparseMla, CrowdOfOverlappingQueries) {
  check_variants(5000, seeds(2, 3), [](Case& spec, Random& random) {
    crowd(spec, random, random.between(1, 2));
    spec.pattern = Picks::kOverlapping;
    spec.picks = random.between(40, 220);
    spec.keys = spec.queries + random.between(spec.picks, 1000);
    spec.batch_invariant = false;
    return can_share(spec);
  });
}

TEST_P(SparseMla, CrowdOfMixedQueries) {
  check_variants(6000, 1, [](Case& spec, Random& random) {
    crowd(spec, random, 3);
    spec.pattern = Picks::kMixed;
    spec.picks = random.between(65, 128);
    spec.keys = spec.queries + 3000;
    spec.batch_invariant = false;
    // These would hide most of a list, and with it the difference between the kinds.
    spec.lengths_dtype.reset();
    spec.offset = Offset::kDefault;
    spec.kv_stride = 1;
    spec.indices_layout = result_layout(random);
    return can_share(spec);
  });
}

TEST_P(SparseMla, CrowdWithMovingMaximum) {
  check_variants(7000, seeds(1, 2), [](Case& spec, Random& random) {
    crowd(spec, random, 1);
    move_the_maximum(spec, random);
    spec.batch_invariant = false;
    return can_share(spec);
  });
}

// The main case in small: every query of a causal sequence picks half of the keys.
TEST_P(SparseMla, CrowdInCausalPrefill) {
  Case spec{.seed = 1, .omit_batch = true, .spare_first_row = false, .causal = true};
  spec.queries = spec.keys = std::max<std::int64_t>(8 * processors(), 100);
  spec.picks = spec.keys / 2;
  EXPECT_TRUE(is_right(spec, device()));
}

TEST_P(SparseMla, CrowdOverLongCaches) {
  for (const std::int64_t keys : {32'768, 131'073, 2'100'000}) {
    Case spec{.seed = 2, .group_heads = 8, .head_dim = 32, .value_dim = 32, .keys = keys};
    spec.pattern = Picks::kMixed;
    spec.queries = 2 * processors() * tile_queries(spec);
    EXPECT_TRUE(is_right(spec, device()));
  }
}

SPARSETILE_TEST_ON(SparseMla, Backend::kCpu, Backend::kGpu);

using SparseMlaAnySize = SparseMla;

TEST_P(SparseMlaAnySize, RandomCalls) {
  for (std::uint64_t seed = 8000; seed < 8300 && !HasFailure(); ++seed) {
    Random random(seed);
    mla::Variant variant;
    variant.dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
    variant.head_dim = static_cast<int>(random.between(1, random.pick({8, 100, 100, 700})));
    variant.value_dim = static_cast<int>(random.between(1, variant.head_dim));
    variant.group_heads = static_cast<int>(random.between(1, 40));
    variant.aligned_keys = random.one_in(2);
    EXPECT_TRUE(is_right(random_case(variant, seed), device()));
  }
}

SPARSETILE_TEST_ON(SparseMlaAnySize, Backend::kCpu);

}  // namespace
}  // namespace sparsetile::test
