// reduce_rows: checks the arguments and picks the back end.

#include <array>

#include "core/checks.h"
#include "core/overlap.h"
#include "core/tensor.h"
#include "gpu/memory.h"
#include "layout/host_view.h"
#include "moe/reduce_problem.h"

namespace sparsetile::moe {
namespace {

constexpr Checks kReduceCheck("reduce_rows");
constexpr std::int64_t kMaxSources = 65536;
constexpr std::int64_t kMaxExtent = std::int64_t{1} << 31;

struct ReduceInputs {
  Argument rows;
  Argument sources;
  Argument weights;
  Argument bias;

  ReduceInputs(const Tensor& rows_tensor, const Tensor& sources_tensor,
               const ReduceRowsOptions& options)
      : rows{"rows", &rows_tensor},
        sources{"sources", &sources_tensor},
        weights{"weights", options.weights ? &*options.weights : nullptr},
        bias{"bias", options.bias ? &*options.bias : nullptr} {}
};

void check_matrix(const Argument& argument, const Argument& first, std::string_view expected) {
  kReduceCheck.view(argument, first);
  if (argument->rank() != 2) {
    kReduceCheck.fail("{} has shape {}, expected {}", argument.name, to_string(argument->shape),
                      expected);
  }
}

void check_like_out(const Argument& argument, const Argument& rows, const Dims& shape) {
  kReduceCheck.view(argument, rows);
  kReduceCheck.dtype(argument, rows->dtype);
  kReduceCheck.shape(argument, shape);
}

void check_reduce_limits(const Tensor& rows, const Tensor& sources) {
  if (sources.shape[1] > kMaxSources) {
    kReduceCheck.fail<Unsupported>("sources has {} entries a token, expected at most {}",
                                   sources.shape[1], kMaxSources);
  }
  if (sources.shape[0] > kMaxExtent || rows.shape[1] > kMaxExtent) {
    kReduceCheck.fail<Unsupported>("out has shape [{}, {}], expected at most {} each way",
                                   sources.shape[0], rows.shape[1], kMaxExtent);
  }
  if (rows.device.type == DeviceType::kCuda && rows.dtype == DType::kFloat32) {
    kReduceCheck.fail<Unsupported>("rows is float32, expected bfloat16 or float16 on the GPU");
  }
}

void check_reduce_memory(const ReduceInputs& inputs, const Argument& out) {
  // A column's bias is read before its sum is written, and by the same thread or warp.
  const bool in_place =
      inputs.bias.tensor != nullptr && is_same_view(*inputs.bias.tensor, *out.tensor);
  const std::array read{inputs.rows, inputs.sources, inputs.weights,
                        in_place ? Argument{} : inputs.bias};
  kReduceCheck.memory(read, {&out, 1});
}

/// What SPARSETILE_CHECK refuses.
void check_sources(const Tensor& sources, std::int64_t row_count, void* stream) {
  const layout::HostView on_host(sources, stream);
  for (std::int64_t token = 0; token < sources.shape[0]; ++token) {
    for (std::int64_t k = 0; k < sources.shape[1]; ++k) {
      const std::int64_t row = integer_at(*on_host, token, k);
      if (row >= -1 && row < row_count) continue;
      kReduceCheck.fail("sources holds {} at entry {} for token {}, expected -1 or one of {} rows",
                        row, k, token, row_count);
    }
  }
}

}  // namespace

Dims reduce_rows_shape(const Tensor& rows, const Tensor& sources,
                       const ReduceRowsOptions& options) {
  const ReduceInputs inputs(rows, sources, options);
  check_matrix(inputs.rows, inputs.rows, "[N, hidden]");
  kReduceCheck.floating(inputs.rows);
  check_matrix(inputs.sources, inputs.rows, "[T, K]");
  kReduceCheck.integer(inputs.sources);
  const Dims shape{sources.shape[0], rows.shape[1]};
  if (options.weights) {
    kReduceCheck.view(inputs.weights, inputs.rows);
    kReduceCheck.floating(inputs.weights);
    kReduceCheck.shape(inputs.weights, sources.shape);
  }
  if (options.bias) check_like_out(inputs.bias, inputs.rows, shape);
  if (options.max_sms && *options.max_sms < 1) {
    kReduceCheck.fail("max_sms is {}, expected at least 1", *options.max_sms);
  }
  check_reduce_limits(rows, sources);
  return shape;
}

void reduce_rows(const Tensor& rows, const Tensor& sources, const Tensor& out,
                 const ReduceRowsOptions& options, const Context& context) {
  const ReduceInputs inputs(rows, sources, options);
  const Argument result{"out", &out};
  check_like_out(result, inputs.rows, reduce_rows_shape(rows, sources, options));
  check_reduce_memory(inputs, result);
  if (element_count(out.shape) == 0) return;
  if (checks_values()) check_sources(sources, rows.shape[0], context.stream);

  const ReduceProblem problem{rows, sources, out, options};
  if (rows.device.type == DeviceType::kCpu) {
    reduce_rows_on_cpu(problem);
    return;
  }
  reduce_rows_on_gpu(problem, context.stream);
  if (checks_values()) gpu::synchronize(rows.device.index, context.stream);
}

}  // namespace sparsetile::moe
