#include "processes.h"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "moe/collective.h"
#include "sparsetile/runtime.h"

namespace sparsetile::test {
namespace {

constexpr unsigned kChildSeconds = 100;

struct Board {
  pthread_barrier_t barrier;
  std::array<std::byte, 1 << 16> bytes;
};

/// Gives the child's process id. Its exit status is what `body` returns.
pid_t start_child(const std::function<int()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(kChildSeconds);
  int status = 1;
  try {
    status = body();
  } catch (const std::exception& error) {
    fmt::print("{}\n", error.what());
  }
  std::fflush(nullptr);
  _exit(status);
}

int wait_for(pid_t child) {
  int status = -1;
  if (child > 0) waitpid(child, &status, 0);
  return status;
}

/// NCCL refuses two ranks on one card, unless it takes them for different hosts.
void keep_nccl_on_loopback(int rank) {
  setenv("NCCL_HOSTID", fmt::format("rank{}", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1);
}

}  // namespace

void in_processes(int ranks, const std::function<void(const moe::Communicator&)>& body) {
  void* memory =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  Board& board = *static_cast<Board*>(memory);
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board.barrier, &shared, ranks);

  std::vector<pid_t> children(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      std::ranges::copy(mine, &board.bytes.at(rank * mine.size()));
      pthread_barrier_wait(&board.barrier);
      std::copy_n(board.bytes.begin(), all.size(), all.begin());
      pthread_barrier_wait(&board.barrier);
    };
    children[rank] = start_child([&] {
      keep_nccl_on_loopback(rank);
      SCOPED_TRACE(fmt::format("rank {}", rank));
      body({.rank = rank, .ranks = ranks, .all_gather = all_gather});
      return testing::Test::HasFailure() ? 1 : 0;
    });
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const int status = wait_for(children[rank]);
    const bool died = WIFSIGNALED(status) && WTERMSIG(status) == SIGUSR1;
    EXPECT_TRUE(status == 0 || died) << "rank " << rank << " ended with status " << status;
  }
  munmap(memory, sizeof(Board));
}

void die() {
  std::fflush(nullptr);
  if (!testing::Test::HasFailure()) raise(SIGUSR1);
  _exit(1);
}

void meet(const moe::Communicator& communicator) { moe::gather(communicator, 0); }

void GpuProcessTest::SetUp() {
  static const bool kHasCard =
      wait_for(start_child([] { return info().cuda.available ? 0 : 1; })) == 0;
  if (kHasCard) return;
  const char* required = std::getenv("SPARSETILE_REQUIRE_GPU");
  ASSERT_FALSE(required != nullptr && std::string_view(required) == "1") << "no GPU";
  GTEST_SKIP() << "no GPU";
}

}  // namespace sparsetile::test
