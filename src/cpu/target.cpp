#include "cpu/target.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace sparsetile::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// All threads work until one deadline, so threads that share a core are not counted twice.
double measure_once(int threads, Clock::duration duration) {
  constexpr int kRounds = 10000;
  std::vector<double> flops(threads);
  const Clock::time_point start = Clock::now();
  parallel_for(threads, threads, [&](std::int64_t item, int /*worker*/) {
    do {
      flops[item] += current_kernels().multiply_add_burst(kRounds);
    } while (Clock::now() < start + duration);
  });
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  return std::accumulate(flops.begin(), flops.end(), 0.0) / elapsed.count();
}

}  // namespace

std::string simd_target() { return std::string(current_kernels().name); }

double measure_peak_flops() {
  constexpr int kTrials = 10;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    best = std::max(best, measure_once(thread_count(), std::chrono::milliseconds(20)));
  }
  return best;
}

}  // namespace sparsetile::cpu
