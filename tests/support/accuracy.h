#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>

#include "sparsetile/tensor.h"

namespace sparsetile::test {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

float rounded_to(DType dtype, float value);

/// The gap between a 16-bit type's numbers at this magnitude; for float32, 1e-5 of the magnitude.
double ulp(DType dtype, double magnitude);

/// Whether a logarithm is within `1e-3 * max(1, |exact|)`. Infinities must be equal.
bool is_close_logarithm(float actual, double exact);

/// The accuracy rule: against float64, the largest error is at most twice that of the plain formula
/// in the input type, plus one ulp of the largest value.
class Accuracy {
 public:
  explicit Accuracy(DType dtype) : dtype_(dtype) {}

  void add(std::int64_t position, float actual, float plain, double exact);
  testing::AssertionResult holds() const;

 private:
  DType dtype_;
  double error_ = 0;
  double plain_error_ = 0;
  double largest_ = 0;
  std::int64_t worst_position_ = 0;
};

}  // namespace sparsetile::test
