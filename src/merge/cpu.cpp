#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/rows.h"
#include "cpu/threads.h"
#include "merge/problem.h"

namespace sparsetile::merge {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float& lse_of(const Problem& problem, const AttentionState& state, std::int64_t row) {
  return static_cast<float*>(state.lse.data)[problem.row_offset(state.lse, row)];
}

void* out_of(const Problem& problem, const AttentionState& state, std::int64_t row) {
  return cpu::address_of(state.out, problem.row_offset(state.out, row));
}

// `values` and `sum` are scratch, each as long as a row.
void merge_row(const Problem& problem, std::int64_t row, float* values, float* sum) {
  const cpu::Kernels& kernels = cpu::current_kernels();
  float max = -kInfinity;
  for (const AttentionState& part : problem.parts) {
    const float lse = lse_of(problem, part, row);
    if (lse > max || (std::isnan(lse) && max != kInfinity) || lse == kInfinity) max = lse;
  }

  std::fill_n(sum, problem.width(), 0.0F);
  float denominator = 1;
  if (!std::isinf(max)) {
    denominator = 0;
    for (const AttentionState& part : problem.parts) {
      denominator += std::exp(lse_of(problem, part, row) - max);
    }
    for (const AttentionState& part : problem.parts) {
      const float lse = lse_of(problem, part, row);
      if (lse == -kInfinity || problem.width() == 0) continue;
      cpu::load_row(kernels, cpu::RowFormat::of(part.out), out_of(problem, part, row), values);
      kernels.add_scaled(values, std::exp(lse - max) / denominator, problem.width(), sum);
    }
  }
  if (problem.width() > 0) {
    cpu::store_row(kernels, sum, 1, cpu::RowFormat::of(problem.merged.out),
                   out_of(problem, problem.merged, row));
  }
  lse_of(problem, problem.merged, row) = max + std::log(denominator);
}

}  // namespace

void run_on_cpu(const Problem& problem) {
  // A task of this many numbers outweighs handing it to a thread.
  constexpr std::int64_t kTaskNumbers = 1 << 16;
  constexpr std::int64_t kRowOverhead = 64;
  const std::int64_t rows = problem.rows();
  const std::int64_t task_rows = ceil_div(kTaskNumbers, problem.width() + kRowOverhead);
  cpu::parallel_for(ceil_div(rows, task_rows), cpu::thread_count(), [&](std::int64_t task, int) {
    cpu::AlignedFloats values(problem.width());
    cpu::AlignedFloats sum(problem.width());
    const std::int64_t end = std::min(rows, (task + 1) * task_rows);
    for (std::int64_t row = task * task_rows; row < end; ++row) {
      merge_row(problem, row, values.data(), sum.data());
    }
  });
}

}  // namespace sparsetile::merge
