#include "bench/measure.h"

#include <algorithm>
#include <chrono>

#include "core/errors.h"
#include "cpu/target.h"
#include "gpu/memory.h"
#include "gpu/timing.h"
#include "progress.h"

namespace sparsetile::cli {
namespace {

constexpr int kGpuReplays = 25;
constexpr int kCpuRuns = 5;
/// Unless their number is given, no CPU run starts after this long.
constexpr double kCpuBudgetSeconds = 2;
/// A limit shorter than this includes the time of an empty graph.
constexpr double kLaunchMattersSeconds = 50e-6;

struct Timing {
  double seconds = 0;
  int runs = 0;
};

Timing time_on_gpu(Workload& workload, int device, int replays, Progress& progress) {
  progress.set_stage("compiling the kernels");
  workload.run(nullptr);
  gpu::synchronize(device);
  progress.set_stage("timing");
  const gpu::Enqueue enqueue = [&](void* stream) { workload.run(stream); };
  const double seconds = gpu::median_seconds(device, enqueue, replays);
  // The checked run comes last: a kernel that skips work once its workspace is used must not pass.
  workload.poison_results();
  workload.run(nullptr);
  gpu::synchronize(device);
  return {seconds, replays};
}

Timing time_on_cpu(Workload& workload, std::optional<int> runs, Progress& progress) {
  std::vector<double> times;
  double total = 0;
  while (std::ssize(times) < runs.value_or(kCpuRuns) && (runs || total < kCpuBudgetSeconds)) {
    progress.set_stage(fmt::format("run {} of {}{}", times.size() + 1, runs ? "" : "at most ",
                                   runs.value_or(kCpuRuns)));
    workload.poison_results();
    const auto start = std::chrono::steady_clock::now();
    workload.run(nullptr);
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    total += times.back();
  }
  std::ranges::sort(times);
  return {(times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2,
          static_cast<int>(times.size())};
}

}  // namespace

Bench::Bench(Backend backend, std::optional<int> replays)
    : backend_(std::move(backend)), replays_(replays) {
  if (backend_.is_gpu()) {
    card_rates_ = rates_of(backend_.name);
  } else {
    cpu_peak_flops_ = cpu::measure_peak_flops();
  }
}

std::string Bench::limit_basis() const {
  if (card_rates_ && backend_.forced) {
    return "the work at this card's own rates; these times say nothing of the card that it "
           "imitates";
  }
  if (card_rates_) return "the work at this card's measured rates";
  if (backend_.is_gpu()) return "unknown, since this card's rates have not been measured";
  return fmt::format(
      "useful flops at the measured float32 multiply-add peak, {:.0f} GFLOPS "
      "(bfloat16 instructions can exceed it)",
      cpu_peak_flops_ / 1e9);
}

std::optional<Limit> Bench::limit_of(const Workload& workload) const {
  if (!backend_.is_gpu() && workload.work().flops == 0) return std::nullopt;
  if (!backend_.is_gpu()) return Limit{workload.work().flops / cpu_peak_flops_, "multiply-add"};
  if (!card_rates_) return std::nullopt;
  Limit limit = workload.limit(*card_rates_);
  if (limit.seconds < kLaunchMattersSeconds) limit.seconds += card_rates_->empty_graph_seconds;
  return limit;
}

Measurement Bench::measure(const Case& bench_case, Size size, const Overrides& overrides) const {
  Progress progress(bench_case.name);
  progress.set_stage("making the inputs");
  const std::unique_ptr<Workload> workload = bench_case.make(backend_.device, size, overrides);
  const Timing timing = backend_.is_gpu() ? time_on_gpu(*workload, backend_.device.index,
                                                        replays_.value_or(kGpuReplays), progress)
                                          : time_on_cpu(*workload, replays_, progress);
  progress.set_stage("checking against float64");
  return {.name = bench_case.name,
          .shape = workload->shape(),
          .seconds = timing.seconds,
          .runs = timing.runs,
          .work = workload->work(),
          .limit = limit_of(*workload),
          .check = workload->check()};
}

void require_correct(const Measurement& measurement) {
  if (!measurement.check.failure.empty()) {
    fail<Error>(measurement.name, "WRONG RESULT: {}", measurement.check.failure);
  }
}

}  // namespace sparsetile::cli
