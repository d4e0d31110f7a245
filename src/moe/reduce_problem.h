#pragma once

#include "gpu/launch.h"
#include "moe/kernels/reduce.h"
#include "sparsetile/reduce_rows.h"

namespace sparsetile::moe {

/// A checked call of reduce_rows, with at least one element of `out`.
struct ReduceProblem {
  const Tensor& rows;
  const Tensor& sources;
  const Tensor& out;
  const ReduceRowsOptions& options;

  /// A bias counts as a first source.
  ReduceShape shape() const {
    return {.tokens = out.shape[0],
            .width = out.shape[1],
            .sources = static_cast<int>(sources.shape[1]) + (options.bias ? 1 : 0),
            .start = options.bias ? -0.0F : 0.0F};
  }
};

void reduce_rows_on_cpu(const ReduceProblem& problem);
void reduce_rows_on_gpu(const ReduceProblem& problem, void* stream);

/// Takes a path of the caller's choice, which the card and the rows must allow.
void reduce_rows_on_gpu(const ReduceProblem& problem, ReducePath path, void* stream);

const gpu::KernelSpec& reduce_rows_kernel(DType dtype, ReducePath path);

}  // namespace sparsetile::moe
