#include "cpu/threads.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "core/errors.h"

namespace sparsetile::cpu {
namespace {

std::atomic<int> requested_threads{0};

// Whether Linux says that this process has been forked and has not called exec since.
bool started_by_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  constexpr int kFieldsBeforeFlags = 6;          // after the name, which ends with ')'
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> line;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// Other code shares OpenMP's thread pool, and may have started it before a fork. So every fork
// counts, even one that came before this library was loaded.
const pid_t kThreadedProcess = started_by_fork() ? 0 : getpid();

// OpenMP ends the process when it cannot start a thread. So before a team grows past any that this
// thread has led, the new threads are tried out. Each keeps its stack until all are joined.
int startable_team(int wanted) {
  thread_local int largest = 1;
  std::vector<std::jthread> trials;
  try {
    for (; largest < wanted; ++largest) trials.emplace_back([] {});
  } catch (const std::exception&) {
    return largest;
  }
  return wanted;
}

}  // namespace

void set_threads(int count) {
  if (count < 0 || count > kMaxThreads) {
    fail("set_threads", "the count is {}, expected 1 to {}, or 0 for the default", count,
         kMaxThreads);
  }
  requested_threads = count;
}

int thread_count() {
  if (getpid() != kThreadedProcess) return 1;
  const int requested = requested_threads;
  return requested > 0 ? requested : omp_get_max_threads();
}

void parallel_for(std::int64_t items, int workers,
                  const std::function<void(std::int64_t item, int worker)>& body) {
  const int team = startable_team(static_cast<int>(std::min<std::int64_t>(items, workers)));
  if (team <= 1) {
    for (std::int64_t item = 0; item < items; ++item) body(item, 0);
    return;
  }
  std::atomic<std::int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
#pragma omp parallel num_threads(team)
  {
    try {
      for (std::int64_t item = next++; item < items && !failed; item = next++) {
        body(item, omp_get_thread_num());
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace sparsetile::cpu
