#pragma once

// Intervals that hold every value of a step over a block. Shared by the host and kernels.

#include "device/types.h"

namespace sparsetile::mask {

/// Both ends are included. Integers of both widths and bools use Range<i64>.
template <class T>
struct Range {
  T low;
  T high;
};

using Integers = Range<i64>;
using Reals = Range<float>;

inline constexpr i64 kLargest = 0x7FFFFFFFFFFFFFFF;
inline constexpr i64 kLargest32 = 0x7FFFFFFF;
inline constexpr float kLargestReal = 0x1.FFFFFEp127F;

constexpr Integers any_integer() { return {-kLargest - 1, kLargest}; }
constexpr Integers any_integer32() { return {-kLargest32 - 1, kLargest32}; }
constexpr Integers any_truth() { return {0, 1}; }
/// A range that ends on the largest float says nothing: its values may be infinite or NaN.
constexpr Reals any_real() { return {-kLargestReal, kLargestReal}; }

constexpr bool is_known(Integers) { return true; }
constexpr bool is_known(Reals a) { return a.low > -kLargestReal && a.high < kLargestReal; }
constexpr Reals checked(Reals a) { return is_known(a) ? a : any_real(); }

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T most(T a, T b) {
  return a < b ? b : a;
}

constexpr Integers point(i32 value) { return {value, value}; }
constexpr Integers point(i64 value) { return {value, value}; }
constexpr Reals point(float value) { return checked({value, value}); }

template <class T>
constexpr Range<T> hull(Range<T> a, Range<T> b) {
  return {least(a.low, b.low), most(a.high, b.high)};
}

constexpr bool within(Integers a, i64 low, i64 high) { return a.low >= low && a.high <= high; }

/// The range of a function that is monotone in each operand while the other is fixed.
template <class T, class Function>
constexpr Range<T> corners(Range<T> a, Range<T> b, Function function) {
  return hull(hull(point(function(a.low, b.low)), point(function(a.low, b.high))),
              hull(point(function(a.high, b.low)), point(function(a.high, b.high))));
}

/// A comparison's range, from whether it surely holds and whether it surely fails.
constexpr Integers truth(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }

}  // namespace sparsetile::mask
