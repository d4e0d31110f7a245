#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sparsetile/tensor.h"

namespace sparsetile::cli {

/// SplitMix64 as a function of its counter, so any thread can produce any part of a stream.
class RandomStream {
 public:
  explicit RandomStream(std::uint64_t seed) : key_(mix(seed)) {}

  std::uint64_t bits(std::uint64_t counter) const { return mix(key_ + counter * kGoldenRatio); }

  /// Uniform below `bound`, to within `bound / 2^32`.
  std::uint32_t below(std::uint32_t bound, std::uint64_t counter) const {
    return ((bits(counter) >> 32) * bound) >> 32;
  }

  /// Writes standard normal numbers `first` to `first + count` of the stream, in a floating type.
  void normal(DType dtype, std::int64_t first, std::int64_t count, void* target) const;

  /// The numbers below `count`, shuffled.
  std::vector<std::int32_t> permutation(std::int64_t count) const;

 private:
  static constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  static std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  template <class Element>
  void draw(const std::vector<Element>& table, std::int64_t first, std::span<Element> target) const;

  std::uint64_t key_;
};

}  // namespace sparsetile::cli
