// Seeded random calls against the float64 reference. A failure prints its case.

#include <gtest/gtest.h>

#include "attention/call.h"
#include "support/backend.h"

namespace sparsetile::test::attn {
namespace {

class AttentionProperty : public BackendTest {
 protected:
  static void check(const Key& key, int count, std::uint64_t first_seed = 0) {
    for (int seed = 0; seed < count; ++seed) {
      ASSERT_TRUE(is_right(random_case(key, first_seed + seed), device()));
    }
  }
};

TEST_P(AttentionProperty, BuiltInOptions) {
  check(kPlain, seeds(8, 60));
  check(kSmall, seeds(12, 60));
}

TEST_P(AttentionProperty, MaskFunctions) { check(kMasked, seeds(10, 80)); }

TEST_P(AttentionProperty, ScoreFunctions) { check(kScored, seeds(8, 60)); }

TEST_P(AttentionProperty, EveryListedKernel) {
  for (const Key& key : kKeys) check(key, seeds(2, 10), 1000);
}

SPARSETILE_TEST_ON(AttentionProperty, Backend::kCpu, Backend::kGpu);

/// Each case of these may compile a kernel, which only a card's tests have time for.
class AttentionSweep : public AttentionProperty {
 protected:
  void SetUp() override {
    AttentionProperty::SetUp();
    if (!IsSkipped() && seeds(0, 1) == 0) GTEST_SKIP() << "too many kernels for the host model";
  }
};

TEST_P(AttentionSweep, HeadSizesThatBrokeOtherPlanners) {
  for (const std::int64_t size : kAwkwardHeadSizes) {
    for (const bool ragged : {false, true}) {
      const Case spec{.key = {DType::kBFloat16, size, size},
                      .ragged = ragged,
                      .queries = {131, 17},
                      .keys = {200, 77},
                      .group_heads = 2,
                      .causal = ragged};
      EXPECT_TRUE(is_right(spec, device()));
    }
  }
}

TEST_P(AttentionSweep, AnyKey) {
  for (int seed = 0; seed < (on_gpu() ? 8 : 80); ++seed) {
    check(random_key(seed, !on_gpu()), 1, seed);
  }
}

TEST_P(AttentionSweep, ScalesOfAnySign) {
  for (const float scale : {-0.2F, 0.0F}) {
    Case spec = random_case(kSmall, 3);
    spec.scale = scale;
    spec.causal = true;
    EXPECT_TRUE(is_right(spec, device()));
  }
}

TEST_P(AttentionSweep, ReversedAndBroadcastInputs) {
  for (const Layout layout : {Layout::kReversed, Layout::kBroadcast}) {
    Case spec = random_case(kSmall, 5);
    spec.qkv_layouts = {layout, layout, layout};
    EXPECT_TRUE(is_right(spec, device()));
  }
}

SPARSETILE_TEST_ON(AttentionSweep, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::attn
