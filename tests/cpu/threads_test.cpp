#include "cpu/threads.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <vector>

#include "sparsetile/error.h"

namespace sparsetile::cpu {
namespace {

class CpuThreads : public testing::Test {
 protected:
  void TearDown() override { set_threads(0); }
};

bool visits_each_item_once(int items, int workers) {
  std::vector<std::atomic<int>> visits(items);
  std::vector<std::atomic<bool>> busy(workers);
  std::atomic<bool> shared_a_worker{false};
  parallel_for(items, workers, [&](std::int64_t item, int worker) {
    if (busy.at(worker).exchange(true)) shared_a_worker = true;
    ++visits.at(item);
    busy[worker] = false;
  });
  return !shared_a_worker && std::ranges::all_of(visits, [](auto& count) { return count == 1; });
}

TEST_F(CpuThreads, EachItemRunsOnce) {
  for (const int items : {0, 1, 2, 1000}) {
    for (const int workers : {1, 2, 5}) EXPECT_TRUE(visits_each_item_once(items, workers));
  }
}

TEST_F(CpuThreads, AnExceptionReachesTheCaller) {
  const auto body = [](std::int64_t item, int /*worker*/) {
    if (item % 7 == 3) throw std::length_error("from a worker");
  };
  EXPECT_THROW(parallel_for(100, 4, body), std::length_error);
  EXPECT_TRUE(visits_each_item_once(100, 4));
}

TEST_F(CpuThreads, ABadCountChangesNothing) {
  const int by_default = thread_count();
  set_threads(3);
  EXPECT_THROW(set_threads(-1), InvalidArgument);
  EXPECT_THROW(set_threads(kMaxThreads + 1), InvalidArgument);
  EXPECT_EQ(thread_count(), 3);
  set_threads(0);
  EXPECT_EQ(thread_count(), by_default);
}

TEST_F(CpuThreads, AForkedChildRunsOnOneThread) {
  set_threads(3);
  ASSERT_TRUE(visits_each_item_once(100, thread_count()));
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    alarm(60);  // A hang fails the test rather than stalling the suite.
    _exit(visits_each_item_once(100, thread_count()) && thread_count() == 1 ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace sparsetile::cpu
