#include "moe/transports/watchdog.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>

namespace sparsetile::moe {
namespace {

using namespace std::chrono_literals;

TEST(Watchdog, BarksAtWorkThatDoesNotEnd) {
  std::uint32_t word = Watchdog::kEnded;
  std::promise<void> bark;
  const std::future<void> barked = bark.get_future();
  const Watchdog watchdog(word, 0.01, [&] { bark.set_value(); });
  EXPECT_EQ(barked.wait_for(50ms), std::future_status::timeout);
  std::atomic_ref(word).store(Watchdog::kBegun);
  EXPECT_EQ(barked.wait_for(60s), std::future_status::ready);
}

TEST(Watchdog, TellsBusyFromStuck) {
  std::uint32_t word = Watchdog::kEnded;
  std::atomic<bool> barked = false;
  const Watchdog watchdog(word, 1, [&] { barked = true; });
  for (int piece = 0; piece < 130; ++piece) {
    std::atomic_ref(word).store(Watchdog::kBegun);
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_FALSE(barked);
}

TEST(FinishesWithin, LeavesSlowWorkBehindAndPassesErrorsOn) {
  EXPECT_TRUE(finishes_within(1e300, [] {}));
  EXPECT_THROW(finishes_within(60, [] { throw std::range_error("inside"); }), std::range_error);
  std::promise<void> release;
  EXPECT_FALSE(
      finishes_within(0.01, [released = release.get_future().share()] { released.wait(); }));
}

}  // namespace
}  // namespace sparsetile::moe
