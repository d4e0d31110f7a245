#pragma once

// Comparisons of the GPU's results with the CPU's.

#include <gtest/gtest.h>

#include "support/array.h"

namespace sparsetile::test::stress {

using Verdict = testing::AssertionResult;

inline constexpr Device kCpu{};
inline constexpr Device kGpu{DeviceType::kCuda, 0};

// All of these also see that nothing around the GPU's result was written.

Verdict have_same_bits(const Array& gpu, const Array& cpu);

/// The accuracy rule allows each side at least one ulp of the largest value, so they get two.
Verdict have_close_values(const Array& gpu, const Array& cpu);

/// Within what each side is allowed, twice.
Verdict have_close_logarithms(const Array& gpu, const Array& cpu);

}  // namespace sparsetile::test::stress
