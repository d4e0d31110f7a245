// Logits that move far between one tile of keys and the next, which normal inputs never do.

#include <gtest/gtest.h>

#include "attention/call.h"
#include "support/backend.h"

namespace sparsetile::test::attn {
namespace {

class AttentionSoftmax : public BackendTest {
 protected:
  /// Makes the logit of key `j` about `slope * j` for every third query, and its opposite for the
  /// next, so that rows that share a warp disagree on when to rescale.
  static void tilt(Call& call, float slope) {
    const std::int64_t width = call.q.width();
    for (std::int64_t row = 0; row < call.q.rows(); ++row) {
      call.q.set(row * width, static_cast<float>(row % 3 - 1) * 8);
    }
    for (std::int64_t key = 0; key < call.k.rows(); ++key) {
      call.k.set(key * width, slope * static_cast<float>(key));
    }
  }
};

TEST_P(AttentionSoftmax, LogitsMayRiseAndFallAtAnyRate) {
  // Over 128 keys: too little to rescale, enough to, and enough to overflow float32.
  for (const float slope : {0.02F, 0.1F, 2.0F}) {
    for (const Key& key : {kPlain, kSmall}) {
      // On Hopper, more than 64 rows take another copy of the step.
      for (const std::int64_t queries : {40, 70}) {
        Call call(plain_case(key, queries, 600));
        tilt(call, slope);
        call.run(device());
        EXPECT_TRUE(matches_reference(call)) << "slope " << slope << ", " << queries << " queries";
      }
    }
  }
}

TEST_P(AttentionSoftmax, ARowRescalesAlikeWithAndWithoutItsNeighbours) {
  Case spec = plain_case(kSmall, 24, 600);
  spec.batch_invariant = true;
  Call together(spec);
  tilt(together, 0.03F);
  together.run(device());
  for (const std::int64_t query : {9, 10, 11}) {
    Call call(spec);
    tilt(call, 0.03F);
    Arguments alone = call.arguments(device());
    for (Tensor* tensor : {&alone.q, &alone.result.out, &alone.result.lse}) {
      *tensor = slice(*tensor, 1, query);
    }
    call.run(alone);
    EXPECT_EQ(call.out.row(query), together.out.row(query)) << query;
    EXPECT_EQ(call.lse.get(query), together.lse.get(query)) << query;
  }
}

TEST_P(AttentionSoftmax, AScoreFunctionMayHideKeysWithAHugeNumber) {
  Call call(plain_case(kScored, 20, 600));
  call.prefix = 600;
  // The last entry serves every key that is further back, so whole tiles have nothing else.
  call.biases = Array(DType::kBFloat16, {1, 50}, Layout::kContiguous);
  for (int distance = 0; distance < 50; ++distance) {
    call.biases.set(distance, distance == 49 ? -1e30F : 0);
  }
  call.run(device());
  EXPECT_TRUE(matches_reference(call));
}

SPARSETILE_TEST_ON(AttentionSoftmax, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::attn
