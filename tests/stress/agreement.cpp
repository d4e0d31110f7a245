#include "stress/agreement.h"

#include <algorithm>
#include <cmath>

#include "support/accuracy.h"

namespace sparsetile::test::stress {
namespace {

Verdict guards_hold(const Array& gpu) {
  return gpu.is_poison_outside() ? testing::AssertionSuccess()
                                 : testing::AssertionFailure() << "wrote outside a result";
}

/// `allowed` gives the distance for the CPU's value. NaN is close to nothing.
template <class Allowed>
Verdict are_within(const Array& gpu, const Array& cpu, Allowed allowed) {
  for (std::int64_t row = 0; row < cpu.rows(); ++row) {
    const std::vector<float> actual = gpu.row(row);
    const std::vector<float> expected = cpu.row(row);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] == expected[i]) continue;
      if (std::isfinite(expected[i]) && std::abs(actual[i] - expected[i]) <= allowed(expected[i])) {
        continue;
      }
      return testing::AssertionFailure() << "row " << row << ", column " << i << " is " << actual[i]
                                         << " on the GPU and " << expected[i] << " on the CPU";
    }
  }
  return guards_hold(gpu);
}

}  // namespace

Verdict have_same_bits(const Array& gpu, const Array& cpu) {
  const std::vector<unsigned char> actual = gpu.bytes();
  const std::vector<unsigned char> expected = cpu.bytes();
  if (actual == expected) return guards_hold(gpu);
  return testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(actual, expected).in1 - actual.begin()
         << " differs from the CPU's";
}

Verdict have_close_values(const Array& gpu, const Array& cpu) {
  float largest = 0;
  for (std::int64_t row = 0; row < cpu.rows(); ++row) {
    for (const float value : cpu.row(row)) largest = std::max(largest, std::abs(value));
  }
  const double allowed = 2 * ulp(cpu.dtype(), largest);
  return are_within(gpu, cpu, [&](float) { return allowed; });
}

Verdict have_close_logarithms(const Array& gpu, const Array& cpu) {
  return are_within(gpu, cpu, [](float value) { return 2e-3 * std::max(1.0F, std::abs(value)); });
}

}  // namespace sparsetile::test::stress
