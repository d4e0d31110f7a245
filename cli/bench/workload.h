#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/limits.h"
#include "sparsetile/tensor.h"

namespace sparsetile::cli {

/// What flags change of a case, for sweeps.
struct Overrides {
  std::optional<std::int64_t> heads;
  std::optional<std::int64_t> queries;
  std::optional<std::int64_t> keys;
  std::optional<std::int64_t> picks;
  std::optional<DType> dtype;
  bool batch_invariant = false;
  std::optional<std::int64_t> head_dim;
  // Of the paged cases.
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> page_size;
  bool e4m3 = false;
};

/// Only useful work counts: padding and masked pairs do not.
struct Work {
  double flops = 0;
  /// Inputs and results, with a gathered row counted for each query that picks it.
  double bytes = 0;
};

/// How sampled rows of a result compare with float64.
struct SpotCheck {
  int rows = 0;
  /// The largest error, as a share of what the accuracy rule allows.
  double worst_share = 0;
  /// The first row that is wrong, and how; empty when all are right.
  std::string failure;
};

/// One call of an operation, with its inputs and results on a device.
class Workload {
 public:
  virtual ~Workload() = default;

  /// The sizes and type, in words.
  virtual std::string shape() const = 0;
  virtual Work work() const = 0;
  virtual Limit limit(const CardRates& rates) const = 0;
  /// Makes the whole public call.
  virtual void run(void* stream) const = 0;
  /// Makes `check` fail on whatever the next run leaves unwritten.
  virtual void poison_results() = 0;
  /// Needs a run that has ended.
  virtual SpotCheck check() const = 0;
};

/// The CPU gets a reduced size, so that a case takes seconds.
enum class Size : std::uint8_t { kFull, kReduced };

struct Case {
  std::string name;
  std::function<std::unique_ptr<Workload>(Device, Size, const Overrides&)> make;
};

// The cases of each family of operations.
std::vector<Case> prefill_cases();
std::vector<Case> decode_cases();
std::vector<Case> selection_cases();
std::vector<Case> attention_cases();
std::vector<Case> mask_cases();
std::vector<Case> reduce_rows_cases();
std::vector<Case> moe_cases();
std::vector<Case> paged_cases();

}  // namespace sparsetile::cli
