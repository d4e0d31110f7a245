#pragma once

// What each operation means, for the CPU and for kernels alike. `of` gives a value, and `over` a
// range that holds `of` for all operands in the given ranges. Nothing traps: 64-bit integers wrap,
// and a 32-bit form is used only where `over` shows that the result fits.

#include "mask/kernels/numbers.h"
#include "mask/kernels/range.h"

namespace sparsetile::mask::op {

/// Sums of integers within this cannot overflow.
inline constexpr i64 kHalfRange = kLargest / 2;

constexpr bool is_small(Integers a) { return within(a, -kHalfRange, kHalfRange); }
constexpr bool is_point(Integers a) { return a.low == a.high; }
constexpr bool fits_32(Integers a) { return within(a, -kLargest32 - 1, kLargest32); }
constexpr i64 magnitude(Integers a) { return most(-a.low, a.high); }

template <class Operation, class T>
Range<T> over_corners(Range<T> a, Range<T> b) {
  return corners(a, b, [](T x, T y) { return Operation::of(x, y); });
}

template <class Operation>
Reals over_known_corners(Reals a, Reals b) {
  return is_known(a) && is_known(b) ? over_corners<Operation>(a, b) : any_real();
}

/// For functions that rounding may keep from being monotone.
struct Unbounded {
  template <class... Ranges>
  static Reals over(Ranges...) {
    return any_real();
  }
};

// Conversions.

struct Widen {
  static i64 of(i32 a) { return a; }
  static Integers over(Integers a) { return a; }
};

/// For a number that is not negative, which is then cheaper to multiply.
struct WidenUnsigned {
  static i64 of(i32 a) { return static_cast<u32>(a); }
  static Integers over(Integers a) { return a; }
};

struct Narrow {
  static i32 of(i64 a) { return static_cast<i32>(a); }
  static Integers over(Integers a) { return a; }
};

struct ToFloat {
  template <class T>
  static float of(T a) {
    return static_cast<float>(a);
  }
  static Reals over(Integers a) { return {of(a.low), of(a.high)}; }
};

/// Toward zero. It saturates, and NaN gives 0.
struct Truncate {
  static i64 of(float a) {
    const i64 whole = static_cast<i64>(ST_LIBM(fabsf)(a) < 0x1p63F ? a : 0.0F);
    return a >= 0x1p63F ? kLargest : a <= -0x1p63F ? -kLargest - 1 : whole;
  }
  static Integers over(Reals a) {
    return is_known(a) ? Integers{of(a.low), of(a.high)} : any_integer();
  }
};

// Arithmetic.

struct Add {
  static i32 of(i32 a, i32 b) { return a + b; }
  static i64 of(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) + b); }
  static float of(float a, float b) { return rounded_sum(a, b); }
  static Integers over(Integers a, Integers b) {
    return is_small(a) && is_small(b) ? Integers{a.low + b.low, a.high + b.high} : any_integer();
  }
  static Reals over(Reals a, Reals b) { return over_known_corners<Add>(a, b); }
};

/// A sum with the score, which may become a fused multiply-add.
struct LooseAdd : Unbounded {
  static float of(float a, float b) { return a + b; }
};

struct Subtract {
  static i32 of(i32 a, i32 b) { return a - b; }
  static i64 of(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) - b); }
  static float of(float a, float b) { return rounded_sum(a, -b); }
  static Integers over(Integers a, Integers b) {
    return is_small(a) && is_small(b) ? Integers{a.low - b.high, a.high - b.low} : any_integer();
  }
  static Reals over(Reals a, Reals b) { return over_known_corners<Subtract>(a, b); }
};

struct Multiply {
  static i32 of(i32 a, i32 b) { return a * b; }
  static i64 of(i64 a, i64 b) { return static_cast<i64>(static_cast<u64>(a) * b); }
  static float of(float a, float b) { return a * b; }
  static Integers over(Integers a, Integers b) {
    const bool safe = is_small(a) && is_small(b) &&
                      ToFloat::of(magnitude(a)) * ToFloat::of(magnitude(b)) < 0x1p62F;
    return safe ? over_corners<Multiply>(a, b) : any_integer();
  }
  static Reals over(Reals a, Reals b) { return over_known_corners<Multiply>(a, b); }
};

struct Divide {
  static float of(float a, float b) { return a / b; }
  static Reals over(Reals a, Reals b) {
    return b.low > 0 || b.high < 0 ? over_known_corners<Divide>(a, b) : any_real();
  }
};

/// An integer over 0 gives 0.
struct FloorDivide {
  template <class T>
  static T of(T a, T b) {
    const bool special = (b == 0) | (b == -1);
    const T divisor = special ? 1 : b;
    const T remainder = a % divisor;
    const T quotient = a / divisor - ((remainder != 0) & ((remainder ^ divisor) < 0));
    return special ? Multiply::of(a, b) : quotient;
  }
  static float of(float a, float b) {
    // As Python does it: floor(a / b) would be one too many where the quotient rounds up.
    const float remainder = ST_LIBM(fmodf)(a, b);
    const bool behind = remainder != 0 && (remainder < 0) != (b < 0);
    return b == 0 ? a / b : ST_LIBM(rintf)((a - remainder) / b) - (behind ? 1.0F : 0.0F);
  }
  static Integers over(Integers a, Integers b) {
    if (!is_small(a)) return any_integer();
    if (b.low > 0 || b.high < 0) return over_corners<FloorDivide>(a, b);
    return {-magnitude(a), magnitude(a)};
  }
  static Reals over(Reals, Reals) { return any_real(); }
};

/// Takes the divisor's sign. An integer modulo 0 gives 0.
struct Modulo {
  template <class T>
  static T of(T a, T b) {
    if (b > 0 && (b & (b - 1)) == 0) return a & (b - 1);
    const T divisor = (b == 0) | (b == -1) ? 1 : b;
    const T remainder = a % divisor;
    return (remainder != 0) & ((remainder ^ divisor) < 0) ? remainder + divisor : remainder;
  }
  static float of(float a, float b) {
    const float remainder = ST_LIBM(fmodf)(a, b);
    return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
  }
  static Integers over(Integers a, Integers b) {
    if (b.low <= 0) return hull(b, point(0));
    if (is_point(b) && FloorDivide::of(a.low, b.low) == FloorDivide::of(a.high, b.low)) {
      return {of(a.low, b.low), of(a.high, b.low)};
    }
    return {0, b.high - 1};
  }
  static Reals over(Reals, Reals) { return any_real(); }
};

struct Power {
  /// The exponent is not negative.
  static i64 of(i64 base, i64 exponent) {
    i64 result = 1;
    for (; exponent > 0; exponent >>= 1, base = Multiply::of(base, base)) {
      if ((exponent & 1) != 0) result = Multiply::of(result, base);
    }
    return result;
  }
  static float of(float base, float exponent) { return power(base, exponent); }
  static Integers over(Integers, Integers) { return any_integer(); }
  static Reals over(Reals, Reals) { return any_real(); }
};

struct Abs {
  template <class T>
  static T of(T a) {
    return a < 0 ? Subtract::of(T{0}, a) : a;
  }
  static float of(float a) { return ST_LIBM(fabsf)(a); }
  static Integers over(Integers a) { return is_small(a) ? folded(a) : any_integer(); }
  static Reals over(Reals a) { return is_known(a) ? folded(a) : any_real(); }

  template <class T>
  static Range<T> folded(Range<T> a) {
    return {most(T{0}, most(a.low, -a.high)), most(-a.low, a.high)};
  }
};

/// Both give NaN if either operand is NaN.
template <bool kLarger>
struct Extreme {
  template <class T>
  static T of(T a, T b) {
    return (kLarger ? a < b : b < a) | !(b == b) ? b : a;  // NOLINT(misc-redundant-expression)
  }
  static Integers over(Integers a, Integers b) { return {of(a.low, b.low), of(a.high, b.high)}; }
  static Reals over(Reals a, Reals b) { return over_known_corners<Extreme>(a, b); }
};
using Minimum = Extreme<false>;
using Maximum = Extreme<true>;

struct Floor {
  static float of(float a) { return ST_LIBM(floorf)(a); }
  static Reals over(Reals a) { return is_known(a) ? Reals{of(a.low), of(a.high)} : any_real(); }
};

struct Sqrt {
  static float of(float a) { return ST_LIBM(sqrtf)(a); }
  static Reals over(Reals a) {
    return is_known(a) && a.low >= 0 ? Reals{of(a.low), of(a.high)} : any_real();
  }
};

struct Exp2 : Unbounded {
  static float of(float a) { return power_of_two(a); }
};
struct Tanh : Unbounded {
  static float of(float a) { return hyperbolic_tangent(a); }
};
struct Log2 : Unbounded {
  static float of(float a) { return binary_logarithm(a); }
};
struct Sin : Unbounded {
  static float of(float a) { return sine(a); }
};
struct Cos : Unbounded {
  static float of(float a) { return cosine(a); }
};

// Bits. A shift by a negative count, or by the width or more, moves every bit out.

struct ShiftLeft {
  template <class T>
  static T of(T a, T count) {
    return static_cast<u64>(count) < 8 * sizeof(T) ? static_cast<T>(static_cast<u64>(a) << count)
                                                   : 0;
  }
  static Integers over(Integers a, Integers count) {
    return fits_32(a) && within(count, 0, 31) ? over_corners<ShiftLeft>(a, count) : any_integer();
  }
};

struct ShiftRight {
  template <class T>
  static T of(T a, T count) {
    constexpr T kLast = 8 * sizeof(T) - 1;
    return a >> (static_cast<u64>(count) < kLast ? count : kLast);
  }
  static Integers over(Integers a, Integers count) {
    return count.low >= 0 ? over_corners<ShiftRight>(a, count) : hull(a, Integers{-1, 0});
  }
};

template <class Operation>
struct Bitwise {
  static Integers over(Integers a, Integers b) {
    if ((within(a, 0, 1) || is_point(a)) && (within(b, 0, 1) || is_point(b))) {
      return over_corners<Operation>(a, b);  // The corners are all the values.
    }
    if (!fits_32(a) || !fits_32(b)) return any_integer();
    return a.low >= 0 && b.low >= 0 ? Integers{0, least(a.high + b.high, kLargest32)}
                                    : any_integer32();
  }
};

struct And : Bitwise<And> {
  template <class T>
  static T of(T a, T b) {
    return a & b;
  }
};
struct Or : Bitwise<Or> {
  template <class T>
  static T of(T a, T b) {
    return a | b;
  }
};
struct Xor : Bitwise<Xor> {
  template <class T>
  static T of(T a, T b) {
    return a ^ b;
  }
};

// Comparisons.

struct Equal {
  template <class T>
  static i32 of(T a, T b) {
    return a == b;
  }
  static i32 of(i32 a, i32 b) { return equal(a, b); }
  template <class T>
  static Integers over(Range<T> a, Range<T> b) {
    if (!is_known(a) || !is_known(b)) return any_truth();
    return truth(a.low == b.high && a.high == b.low, a.high < b.low || b.high < a.low);
  }
};

struct Less {
  template <class T>
  static i32 of(T a, T b) {
    return a < b;
  }
  template <class T>
  static Integers over(Range<T> a, Range<T> b) {
    return is_known(a) && is_known(b) ? truth(a.high < b.low, a.low >= b.high) : any_truth();
  }
};

struct LessEqual {
  template <class T>
  static i32 of(T a, T b) {
    return a <= b;
  }
  template <class T>
  static Integers over(Range<T> a, Range<T> b) {
    return is_known(a) && is_known(b) ? truth(a.high <= b.low, a.low > b.high) : any_truth();
  }
};

struct Where {
  template <class T>
  static T of(i32 condition, T a, T b) {
    return condition != 0 ? a : b;
  }
  template <class T>
  static Range<T> over(Integers condition, Range<T> a, Range<T> b) {
    return is_point(condition) ? (condition.low != 0 ? a : b) : hull(a, b);
  }
};

// Look-ups: an index becomes a Place, places and strides an address, and that a Load.

struct Place {
  template <class T>
  static T of(T index, T extent) {
    // In the other order, NVRTC 13.0 never finishes when it finds the index to be 0.
    return least(most(T{0}, index < 0 ? index + extent : index), extent - 1);
  }
  static Integers over(Integers, Integers extent) { return {0, extent.high - 1}; }
};

template <class Stored, class Value, i64 kLow, i64 kHigh>
struct LoadInteger {
  static Value of(i64 address) { return load_from<Stored>(address); }
  static Integers over(Integers) { return {kLow, kHigh}; }
};
using LoadUInt8 = LoadInteger<u8, i32, 0, 255>;
using LoadInt8 = LoadInteger<signed char, i32, -128, 127>;
using LoadInt16 = LoadInteger<short, i32, -32768, 32767>;
using LoadInt32 = LoadInteger<i32, i32, -kLargest32 - 1, kLargest32>;
using LoadInt64 = LoadInteger<i64, i64, -kLargest - 1, kLargest>;

template <class Stored>
struct LoadReal : Unbounded {
  static float of(i64 address) { return static_cast<float>(load_from<Stored>(address)); }
};
using LoadFloat32 = LoadReal<float>;
using LoadFloat64 = LoadReal<double>;

struct LoadBFloat16 : Unbounded {
  static float of(i64 address) { return from_bits(u32{load_from<u16>(address)} << 16); }
};

struct LoadFloat16 : Unbounded {
  static float of(i64 address) {
    const u32 bits = load_from<u16>(address);
    const u32 moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
    // The product rebiases the exponent, of subnormal numbers too.
    return from_bits((bits & 0x7C00) == 0x7C00 ? moved | 0x7F800000 : moved) * 0x1p112F;
  }
};

}  // namespace sparsetile::mask::op
