#include "bench/random.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "core/fp8.h"
#include "core/half.h"

namespace sparsetile::cli {
namespace {

// A normal number is one of 65,536 equally likely quantiles, so a counter gives four of them.
constexpr int kQuantileBits = 16;
constexpr int kQuantiles = 1 << kQuantileBits;
constexpr int kDrawsPerCounter = 4;

struct QuantileTables {
  std::vector<float> float32 = std::vector<float>(kQuantiles);
  std::vector<std::uint16_t> bfloat16;
  std::vector<std::uint16_t> float16;
  std::vector<std::uint8_t> e4m3;

  QuantileTables() {
    double x = 0;
    for (int i = 0; i < kQuantiles / 2; ++i) {
      const double tail = 0.5 - (i + 0.5) / kQuantiles;
      // Newton's method, from the quantile before.
      for (double step = 1; std::abs(step) > 1e-6; x += step) {
        const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
        step = (std::erfc(x / std::numbers::sqrt2) / 2 - tail) / density;
      }
      float32[2 * i] = static_cast<float>(x);
      float32[2 * i + 1] = static_cast<float>(-x);
    }
    for (const float value : float32) {
      bfloat16.push_back(float_to_bfloat16(value));
      float16.push_back(float_to_float16(value));
      e4m3.push_back(float_to_e4m3(value));
    }
  }
};

}  // namespace

template <class Element>
void RandomStream::draw(const std::vector<Element>& table, std::int64_t first,
                        std::span<Element> target) const {
  const auto quantile = [&](std::uint64_t word, std::uint64_t part) {
    return table[(word >> (part * kQuantileBits)) % kQuantiles];
  };
  for (std::size_t done = 0; done < target.size();) {
    const std::uint64_t position = first + done;
    const std::uint64_t word = bits(position / kDrawsPerCounter);
    if (position % kDrawsPerCounter == 0 && target.size() - done >= kDrawsPerCounter) {
      for (int part = 0; part < kDrawsPerCounter; ++part) target[done++] = quantile(word, part);
    } else {
      target[done++] = quantile(word, position % kDrawsPerCounter);
    }
  }
}

void RandomStream::normal(DType dtype, std::int64_t first, std::int64_t count, void* target) const {
  static const QuantileTables tables;
  if (dtype == DType::kFloat32) {
    draw(tables.float32, first, std::span(static_cast<float*>(target), count));
  } else if (dtype == DType::kFloat8E4M3) {
    draw(tables.e4m3, first, std::span(static_cast<std::uint8_t*>(target), count));
  } else {
    draw(dtype == DType::kBFloat16 ? tables.bfloat16 : tables.float16, first,
         std::span(static_cast<std::uint16_t*>(target), count));
  }
}

std::vector<std::int32_t> RandomStream::permutation(std::int64_t count) const {
  std::vector<std::int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (std::int64_t i = 1; i < count; ++i) std::swap(numbers[i], numbers[below(i + 1, i)]);
  return numbers;
}

}  // namespace sparsetile::cli
