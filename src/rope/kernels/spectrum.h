#pragma once

// A rotary embedding's frequencies, as the host and kernels work them out for a sequence's length.

#include "device/types.h"

namespace sparsetile::rope {

inline constexpr int kMaxPairs = 288;

/// What happens to the frequencies of a sequence that is longer than `Spectrum::threshold`.
enum class Stretch : u8 {
  kNone,
  /// The base grows with the length.
  kDynamic,
  /// A second set follows the first.
  kSecondSet,
};

/// How a head's numbers form pairs, and what a rotated pair is multiplied by.
struct Pairing {
  i32 pairs;
  float magnitude;
  bool interleaved;
};

struct Spectrum {
  Pairing pairing;
  Stretch stretch;
  i64 threshold;
  double factor;
  /// Turns a position, below 2^32.
  double turns[kMaxPairs];
};

// Kernels have no math library, and float32 is too coarse for a frequency.

/// `x` is finite and at least 1.
constexpr double precise_log(double x) {
  int halvings = 0;
  for (; x > 1.4142135623730951; x *= 0.5) ++halvings;
  const double z = (x - 1) / (x + 1);
  double sum = 0;
  for (int n = 21; n > 0; n -= 2) sum = sum * z * z + 1.0 / n;
  return halvings * 0.6931471805599453 + 2 * z * sum;
}

/// `x` is finite and at most 0.
constexpr double precise_exp(double x) {
  int squarings = 0;
  for (; x < -0.25; x *= 0.5) ++squarings;
  double sum = 1;
  for (int n = 13; n > 0; --n) sum = 1 + sum * x * (1.0 / n);
  for (; squarings > 0; --squarings) sum *= sum;
  return sum;
}

/// The length of a sequence whose last token stands here.
constexpr i64 length_after(i64 position) { return position + (position < 0x7FFFFFFFFFFFFFFF); }

/// The frequencies of one sequence.
class Frequencies {
 public:
  constexpr Frequencies(const Spectrum& spectrum, i64 length)
      : pairs_(spectrum.pairing.pairs), turns_(spectrum.turns) {
    if (spectrum.stretch == Stretch::kNone || length <= spectrum.threshold) return;
    if (spectrum.stretch == Stretch::kSecondSet) {
      turns_ += pairs_;
    } else if (pairs_ > 1) {
      // The base grows by `growth ** (pairs / (pairs - 1))`.
      const double excess = static_cast<double>(length - spectrum.threshold);
      const double growth = 1 + spectrum.factor * excess / static_cast<double>(spectrum.threshold);
      ratio_ = precise_exp(-precise_log(growth) / (pairs_ - 1));
    }
  }

  /// Calls `take(pair, frequency)` for every `step`th pair from `first` on. A frequency is in the
  /// form that `phase_at` takes.
  template <class Take>
  constexpr void for_each(i32 first, i32 step, const Take& take) const {
    const double stride = ratio_to_the(step);
    double shrink = ratio_to_the(first);
    for (i32 pair = first; pair < pairs_; pair += step, shrink *= stride) {
      const double turns = turns_[pair] * shrink;
      const double fraction = turns - static_cast<double>(static_cast<i64>(turns));
      take(pair, static_cast<u64>(static_cast<i64>(fraction * 0x1p63)) << 1);
    }
  }

 private:
  constexpr double ratio_to_the(i32 exponent) const {
    double result = 1;
    for (double power = ratio_; exponent > 0; exponent >>= 1, power *= power) {
      if ((exponent & 1) != 0) result *= power;
    }
    return result;
  }

  i32 pairs_;
  const double* turns_;
  double ratio_ = 1;
};

}  // namespace sparsetile::rope
