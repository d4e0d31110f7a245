#include <gmock/gmock.h>

#include "sparsetile/sparsetile.h"

namespace sparsetile {
namespace {

TEST(Info, FollowsSetThreads) {
  const int default_threads = info().cpu.threads;
  set_threads(default_threads + 3);
  EXPECT_THROW(set_threads(-1), InvalidArgument);
  EXPECT_EQ(info().cpu.threads, default_threads + 3);
  set_threads(0);
  EXPECT_EQ(info().cpu.threads, default_threads);
}

TEST(Info, NamesAMissingDriver) {
  const CudaInfo cuda = info().cuda;
  if (!cuda.driver_version.empty()) GTEST_SKIP() << "a driver is installed";
  EXPECT_FALSE(cuda.available);
  EXPECT_TRUE(cuda.cards.empty());
  EXPECT_THAT(cuda.reason, testing::StartsWith("no NVIDIA driver is installed"));
}

}  // namespace
}  // namespace sparsetile
