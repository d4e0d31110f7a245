#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "cpu/attention.h"

namespace sparsetile::cpu {

/// Some heads' sums over several segments of their keys.
class Totals {
 public:
  void reset(int heads, std::int64_t value_dim) {
    value_dim_ = value_dim;
    heads_.assign(heads, {-std::numeric_limits<float>::infinity(), 0, nullptr});
    numerators_.assign(heads * value_dim, 0.0F);
  }

  Sums sums(int head) const {
    return {heads_[head].max, heads_[head].denominator, &numerators_[head * value_dim_]};
  }

  template <class Part>
  void merge(const Kernels& kernels, const Part& part) {
    for (int head = 0; head < std::ssize(heads_); ++head) {
      const Sums more = part.sums(head);
      if (more.denominator == 0) continue;
      Sums& total = heads_[head];
      float* numerators = &numerators_[head * value_dim_];
      if (total.denominator == 0) {
        std::copy_n(more.numerators, value_dim_, numerators);
        total = {more.max, more.denominator, nullptr};
        continue;
      }
      if (more.max > total.max) {
        const float decay = std::exp(total.max - more.max);
        kernels.narrow(numerators, decay, value_dim_, DType::kFloat32, numerators);
        total.denominator *= decay;
        total.max = more.max;
      }
      const float weight = std::exp(more.max - total.max);
      kernels.add_scaled(more.numerators, weight, value_dim_, numerators);
      total.denominator += weight * more.denominator;
    }
  }

 private:
  std::int64_t value_dim_ = 0;
  std::vector<Sums> heads_;
  std::vector<float> numerators_;
};

struct Normalised {
  /// Turns the numerators into `out`.
  float factor;
  float lse;
  float lse_of_keys;
};

/// A `sink` of -inf is none.
inline Normalised normalise(const Sums& sums, double sink) {
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  if (sums.denominator == 0) return {0, static_cast<float>(sink), kNone};
  const double of_keys = sums.max + std::log(double{sums.denominator});
  const auto lse_of_keys = static_cast<float>(of_keys);
  if (sink == kNone) return {1 / sums.denominator, lse_of_keys, lse_of_keys};
  const double lse = std::max(of_keys, sink) + std::log1p(std::exp(-std::abs(of_keys - sink)));
  return {static_cast<float>(1 / (sums.denominator + std::exp(sink - sums.max))),
          static_cast<float>(lse), lse_of_keys};
}

/// Entry `head` of `sinks`, if there are any.
inline float sink_of(const std::optional<Tensor>& sinks, std::int64_t head) {
  if (!sinks) return -std::numeric_limits<float>::infinity();
  return load_float(sinks->data, sinks->dtype, head * sinks->strides[0]);
}

}  // namespace sparsetile::cpu
