#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <utility>
#include <vector>

namespace sparsetile::test {

/// SplitMix64. Unlike the standard distributions, it gives the same cases with every compiler.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = bits(); }

  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
    return mixed ^ (mixed >> 31);
  }

  /// Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }

  bool one_in(std::int64_t count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  /// Bell-shaped, with mean 0 and variance 1: the sum of four uniform numbers.
  float normal() {
    const std::uint64_t word = bits();
    const auto sum = static_cast<std::int32_t>((word & 0xFFFF) + (word >> 16 & 0xFFFF) +
                                               (word >> 32 & 0xFFFF) + (word >> 48));
    return static_cast<float>(sum - 2 * 0xFFFF) * (1.7320508F / 0x10000);
  }

  template <class T>
  void shuffle(std::vector<T>& values) {
    for (auto i = std::ssize(values) - 1; i > 0; --i) std::swap(values[i], values[between(0, i)]);
  }

 private:
  std::uint64_t state_;
};

}  // namespace sparsetile::test
