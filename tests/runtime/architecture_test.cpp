#include "gpu/architecture.h"

#include <gmock/gmock.h>

#include "../support/scoped_variable.h"
#include "sparsetile/error.h"

namespace sparsetile::gpu {
namespace {

constexpr int kKiB = 1024;

DeviceFacts plan(int architecture, int kib, std::optional<int> forced = {}) {
  return plan_card({architecture, 10, kib * kKiB}, forced, "the card");
}

TEST(Architecture, ACardPlansAsItselfOrAsItsNearestRelative) {
  const struct {
    int card, kib, planned, planned_kib;
  } cases[] = {{80, 163, 80, 163}, {86, 99, 86, 99},     {87, 163, 86, 99},    {89, 99, 89, 99},
               {90, 227, 90, 227}, {100, 227, 100, 227}, {103, 227, 100, 227}, {110, 99, 89, 99},
               {120, 99, 120, 99}, {121, 99, 120, 99},   {130, 300, 120, 99}};
  for (const auto& [card, kib, planned, planned_kib] : cases) {
    EXPECT_THAT(plan(card, kib), testing::FieldsAre(planned, 10, planned_kib * kKiB)) << card;
  }
  EXPECT_THROW(plan(75, 64), Unsupported);
}

TEST(Architecture, AForcedCardHasTheLesserSharedMemory) {
  for (const int forced : kArchitectures) {
    EXPECT_THAT(plan(90, 227, forced), testing::FieldsAre(forced, 10, shared_bytes_of(forced)));
  }
  EXPECT_THAT(plan(89, 99, 80), testing::FieldsAre(80, 10, 99 * kKiB));
}

TEST(Architecture, NoCardIsForcedBeyondItsInstructions) {
  EXPECT_THROW(plan(86, 99, 89), Unsupported);
  EXPECT_THROW(plan(89, 99, 120), Unsupported);
  EXPECT_THROW(plan(100, 227, 90), Unsupported);
}

TEST(Architecture, TheVariableNamesOneThatHasKernels) {
  const auto target_name = [](const char* value) {
    const test::ScopedVariable variable("SPARSETILE_ARCH", value);
    const Target target = target_for(kHopper);
    return std::to_string(target.planned) + " for " + compiler_name(target);
  };
  EXPECT_EQ(target_name(""), "90 for sm_90a");
  EXPECT_EQ(target_name("sm_90"), "90 for sm_90a");
  EXPECT_EQ(target_name("sm_86"), "86 for sm_90");
  EXPECT_EQ(target_name("sm_100a"), "100 for sm_90");
  for (const char* bad : {"89", "sm_", "sm_75", "sm_87", "sm_89x", "sm_-89", "sm_99999999999"}) {
    EXPECT_THROW(target_name(bad), InvalidArgument) << bad;
  }
}

}  // namespace
}  // namespace sparsetile::gpu
