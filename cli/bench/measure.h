#pragma once

#include <optional>
#include <string>

#include "backend.h"
#include "bench/workload.h"

namespace sparsetile::cli {

struct Measurement {
  std::string name;
  std::string shape;
  /// The median of `runs` timed runs.
  double seconds = 0;
  int runs = 0;
  Work work;
  /// Absent on a card whose rates are unknown.
  std::optional<Limit> limit;
  SpotCheck check;

  double tflops() const { return work.flops / seconds / 1e12; }
  double gigabytes_per_second() const { return work.bytes / seconds / 1e9; }
  double share_of_limit() const { return limit->seconds / seconds; }
};

/// Times and checks cases on one device.
class Bench {
 public:
  /// `replays` is the number of timed runs: by default 25 on a GPU, and on the CPU up to 5.
  Bench(Backend backend, std::optional<int> replays);

  Measurement measure(const Case& bench_case, Size size, const Overrides& overrides) const;

  /// What the limits rest on, in words.
  std::string limit_basis() const;

 private:
  std::optional<Limit> limit_of(const Workload& workload) const;

  Backend backend_;
  std::optional<int> replays_;
  std::optional<CardRates> card_rates_;
  double cpu_peak_flops_ = 0;
};

/// Throws Error when the spot check failed.
void require_correct(const Measurement& measurement);

}  // namespace sparsetile::cli
