#include "support/accuracy.h"

#include <algorithm>
#include <cmath>

#include "core/half.h"

namespace sparsetile::test {

float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBFloat16 ? bfloat16_to_float(float_to_bfloat16(value))
                                   : float16_to_float(float_to_float16(value));
}

double ulp(DType dtype, double magnitude) {
  if (dtype == DType::kFloat32) return 1e-5 * std::abs(magnitude);
  const int fraction_bits = dtype == DType::kBFloat16 ? 7 : 10;
  const int least_exponent = dtype == DType::kBFloat16 ? -126 : -14;
  return std::ldexp(1.0, std::max(std::ilogb(magnitude), least_exponent) - fraction_bits);
}

bool is_close_logarithm(float actual, double exact) {
  if (std::isinf(exact)) return actual == exact;
  return std::abs(actual - exact) <= 1e-3 * std::max(1.0, std::abs(exact));
}

void Accuracy::add(std::int64_t position, float actual, float plain, double exact) {
  const double error = std::isnan(actual - exact) ? kInfinity : std::abs(actual - exact);
  if (error > error_) {
    error_ = error;
    worst_position_ = position;
  }
  plain_error_ = std::max(plain_error_, std::abs(plain - exact));
  largest_ = std::max(largest_, std::abs(exact));
}

testing::AssertionResult Accuracy::holds() const {
  const double allowed = 2 * plain_error_ + ulp(dtype_, largest_);
  if (std::isfinite(allowed) && error_ <= allowed) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "element " << worst_position_ << " is off by " << error_ << ", allowed " << allowed
         << " (the plain formula by " << plain_error_ << ", largest value " << largest_ << ")";
}

}  // namespace sparsetile::test
