#pragma once

#include <string>

namespace sparsetile::cpu {

/// The instruction set that the kernels run with on this machine, such as "AVX2".
std::string simd_target();

/// The float32 multiply-add rate of `thread_count()` threads, in floating-point operations a
/// second. Takes about 0.2 s.
double measure_peak_flops();

}  // namespace sparsetile::cpu
