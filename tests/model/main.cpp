// GoogleTest's main for the model. A test's schedules depend only on its name and on the
// environment's seed, so it fails alone as it does among others.

#include <gtest/gtest.h>

#include <cinttypes>
#include <cstdio>
#include <string>

#include "model.h"

namespace {

namespace model = sparsetile::model;

class Seeder : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    const std::string name = std::string(test.test_suite_name()) + test.name();
    model::set_seed(model::environment_seed() + std::hash<std::string>{}(name));
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    if (test.result()->Failed()) {
      std::printf("To repeat: SPARSETILE_MODEL_SEED=%" PRIu64 " and --gtest_filter='%s.%s'\n",
                  model::environment_seed(), test.test_suite_name(), test.name());
    }
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Seeder);
  return RUN_ALL_TESTS();
}
