#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "gpu/kernel_list.h"
#include "gpu/view.h"
#include "moe/kernels/reduce_rows.h"
#include "moe/reduce_problem.h"

namespace sparsetile::moe {
namespace {

constexpr std::array kPathNames{"kStaged", "kVectors", "kElements", "kStagedLoads"};
constexpr std::int64_t kVectorBytes = 16;
constexpr std::int64_t kVectorElements = 8;

std::array<gpu::KernelSpec, kPathNames.size()> make_specs(std::string_view type) {
  std::array<gpu::KernelSpec, kPathNames.size()> specs;
  for (std::size_t path = 0; path < specs.size(); ++path) {
    specs[path] = {
        .name = "reduce_rows",
        .header = "moe/kernels/reduce_rows.cuh",
        .function = fmt::format("moe::reduce_listed_rows<device::Half::{}, moe::ReducePath::{}>",
                                type, kPathNames[path]),
        .params = "moe::ReduceRowsParams",
        .threads = 32 * reduce_warps(static_cast<ReducePath>(path))};
  }
  return specs;
}

bool has_aligned_rows(const Tensor& matrix) {
  if (matrix.shape[0] == 0) return true;
  return reinterpret_cast<std::uintptr_t>(matrix.data) % kVectorBytes == 0 &&
         matrix.shape[1] % kVectorElements == 0 && matrix.strides[1] == 1 &&
         (matrix.shape[0] == 1 || matrix.strides[0] % kVectorElements == 0);
}

/// Up to a fifth of the card cannot keep its memory busy. Then shared memory's bandwidth sets the
/// pace, and a bulk store would take every sum through it twice.
ReducePath choose_path(int architecture, bool aligned, bool on_few_multiprocessors) {
  const ReducePath path = reduce_path(architecture, aligned);
  return path == ReducePath::kStaged && on_few_multiprocessors ? ReducePath::kStagedLoads : path;
}

}  // namespace

const gpu::KernelSpec& reduce_rows_kernel(DType dtype, ReducePath path) {
  static const std::array specs{make_specs("kBFloat16"), make_specs("kFloat16")};
  return specs[dtype == DType::kBFloat16 ? 0 : 1][static_cast<std::size_t>(path)];
}

std::vector<gpu::KernelSpec> reduce_rows_kernels(int architecture) {
  std::vector<gpu::KernelSpec> kernels;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const bool aligned : {true, false}) {
      for (const bool few : {false, true}) {
        kernels.push_back(reduce_rows_kernel(dtype, choose_path(architecture, aligned, few)));
      }
    }
  }
  return kernels;
}

void reduce_rows_on_gpu(const ReduceProblem& problem, ReducePath path, void* stream) {
  const ReduceRowsParams params{.shape = problem.shape(),
                                .row_count = problem.rows.shape[0],
                                .rows = gpu::make_view<2>(problem.rows),
                                .sources = gpu::make_view<2>(problem.sources),
                                .weights = gpu::make_view<2>(problem.options.weights),
                                .bias = gpu::make_view<2>(problem.options.bias),
                                .out = gpu::make_view<2>(problem.out)};
  const int device = problem.out.device.index;
  const std::int64_t all = gpu::device_facts(device).multiprocessors;
  const gpu::Grid grid{.blocks = std::min(all, problem.options.max_sms.value_or(all)),
                       .shared_bytes = reduce_rows_shared_bytes(path)};
  const gpu::DeviceScope scope(device);
  gpu::launch(gpu::load_kernel(reduce_rows_kernel(problem.out.dtype, path), device), grid, &params,
              stream);
}

void reduce_rows_on_gpu(const ReduceProblem& problem, void* stream) {
  const bool aligned = has_aligned_rows(problem.rows) && has_aligned_rows(problem.out) &&
                       (!problem.options.bias || has_aligned_rows(*problem.options.bias));
  const gpu::DeviceFacts& card = gpu::device_facts(problem.out.device.index);
  const std::optional<std::int64_t>& max_sms = problem.options.max_sms;
  const bool few = max_sms && *max_sms <= ceil_div(card.multiprocessors, 5);
  reduce_rows_on_gpu(problem, choose_path(card.architecture, aligned, few), stream);
}

}  // namespace sparsetile::moe
