#pragma once

// The loop that sums each token's rows, on the CPU. kernels/reduce.h has its policies and its
// arithmetic.

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "moe/kernels/reduce.h"

namespace sparsetile::moe {

/// One thread's sum of one token at a time.
class CpuRowSum {
 public:
  CpuRowSum(const ReduceShape& shape, DType dtype) : shape_(shape), dtype_(dtype) {}

  void add(const Source& source) {
    if (source.row != nullptr) sources_.push_back(source);
  }

  /// Writes columns `first` to `end` of the sum, and forgets the sources.
  void store(const Target& target, std::int64_t first, std::int64_t end);

 private:
  /// Writes what whole vectors can, and gives the first column that is left.
  std::int64_t store_vectors(const Target& target, float start, std::int64_t first,
                             std::int64_t end);

  ReduceShape shape_;
  DType dtype_;
  std::vector<Source> sources_;
  std::vector<cpu::WeightedRow> terms_;
};

/// Several threads call the policy at once.
template <class Policy>
void reduce_on_cpu(const Policy& policy, const ReduceShape& shape, DType dtype, int threads) {
  if (shape.tokens <= 0 || shape.width <= 0) return;
  // A task that writes this many numbers outweighs handing it to a thread.
  constexpr i64 kTaskNumbers = 1 << 15;
  const i64 task_tokens = ceil_div(kTaskNumbers, shape.width);
  const i64 shares = ceil_div(shape.width, kTaskNumbers);
  const auto run_task = [&](i64 task, CpuRowSum& sum) {
    const i64 first_token = task / shares * task_tokens;
    const i64 first = task % shares * kTaskNumbers;
    for (i64 token = first_token; token < std::min(shape.tokens, first_token + task_tokens);
         ++token) {
      const Target target = policy.target(token);
      if (target.row == nullptr) continue;
      for (int k = 0; k < shape.sources; ++k) sum.add(policy.source(token, k));
      sum.store(target, first, std::min(shape.width, first + kTaskNumbers));
    }
  };
  cpu::parallel_for_with<CpuRowSum>(ceil_div(shape.tokens, task_tokens) * shares, threads, run_task,
                                    shape, dtype);
}

}  // namespace sparsetile::moe
