#pragma once

#include <string>
#include <string_view>

#include "mask/kernels/captures.h"
#include "sparsetile/expression.h"

namespace sparsetile::mask {

// Each function below may be null.

/// Text for `KernelSpec::source` that defines, in straight-line code:
///
///   struct sparsetile::mask::Generated {
///     static constexpr bool kHasMask, kHasScore;
///     static bool mask(const Tables&, i32 b, i32 h, i32 q, i32 kv);
///     static float score(const Tables&, float x, i32 b, i32 h, i32 q, i32 kv);
///   };
std::string cuda_source(const MaskFunction* mask, const ScoreFunction* score);

/// The part of `cuda_source` that depends on the function; empty for none.
std::string_view cuda_body(const Function* function);

/// As `cuda_source`, for the function that kernels/build.cuh sorts blocks by.
std::string classifier_source(const MaskFunction& mask);

/// Fills in the program's CUDA statements.
void print_as_cuda(Program& program);

/// The values for this call. The function's tables are not empty.
Captures captures(const Function* function);

}  // namespace sparsetile::mask
