#include "moe/reduce_cpu.h"

#include <bit>
#include <cmath>

#include "core/half.h"
#include "cpu/rows.h"
#include "moe/reduce_problem.h"

namespace sparsetile::moe {
namespace {

/// Stores a NaN as the GPU does.
void store_sum(void* row, DType dtype, std::int64_t offset, float sum) {
  if (!std::isnan(sum)) {
    store_float(row, dtype, offset, sum);
  } else if (dtype == DType::kFloat32) {
    static_cast<float*>(row)[offset] = std::bit_cast<float>(0x7FFFFFFFU);
  } else {
    static_cast<std::uint16_t*>(row)[offset] = 0x7FFF;
  }
}

struct ListedHostRows {
  const ReduceProblem& problem;

  static void* row_of(const Tensor& matrix, i64 row) {
    return cpu::address_of(matrix, row * matrix.strides[0]);
  }

  Target target(i64 token) const { return {row_of(problem.out, token), problem.out.strides[1]}; }

  Source source(i64 token, int k) const {
    const auto& [weights, bias, max_sms] = problem.options;
    if (bias && k-- == 0) return {row_of(*bias, token), 1, bias->strides[1]};
    const i64 row = integer_at(problem.sources, token, k);
    if (row < 0 || row >= problem.rows.shape[0]) return {};
    const float weight =
        weights ? load_float(row_of(*weights, token), weights->dtype, k * weights->strides[1]) : 1;
    return {row_of(problem.rows, row), weight, problem.rows.strides[1]};
  }
};

}  // namespace

std::int64_t CpuRowSum::store_vectors(const Target& target, float start, std::int64_t first,
                                      std::int64_t end) {
  if (target.step != 1) return first;
  terms_.clear();
  for (const Source& source : sources_) {
    if (source.step != 1) return first;
    terms_.push_back({source.row, source.weight});
  }
  return cpu::current_kernels().sum_rows(terms_, start, dtype_, first, end, target.row);
}

void CpuRowSum::store(const Target& target, std::int64_t first, std::int64_t end) {
  const float start = sources_.empty() ? 0 : shape_.start;
  for (std::int64_t column = store_vectors(target, start, first, end); column < end; ++column) {
    float sum = start;
    for (const Source& source : sources_) {
      sum = std::fma(source.weight, load_float(source.row, dtype_, column * source.step), sum);
    }
    store_sum(target.row, dtype_, column * target.step, sum);
  }
  sources_.clear();
}

void reduce_rows_on_cpu(const ReduceProblem& problem) {
  reduce_on_cpu(ListedHostRows{problem}, problem.shape(), problem.out.dtype, cpu::thread_count());
}

}  // namespace sparsetile::moe
