#pragma once

// The few scalar functions that the host and the device spell differently.

#include "device/types.h"

#ifdef __CUDA_ARCH__
#define ST_LIBM(name) name
#else
#define ST_LIBM(name) __builtin_##name
#endif

namespace sparsetile::mask {

inline constexpr float kLog2E = 1.4426950408889634F;

#ifdef __CUDA_ARCH__

inline float from_bits(u32 bits) { return __uint_as_float(bits); }

/// Never fused with a product, so that a mask's pairs, its bounds and the CPU round alike.
inline float rounded_sum(float a, float b) { return __fadd_rn(a, b); }

/// ptxas 13.0 folds `max(min(x, n), 0) == n` into one instruction whose predicate is wrong. It does
/// not see that form in a test of the differing bits, which is one instruction too.
inline bool equal(i32 a, i32 b) {
  i32 differing;
  asm("xor.b32 %0, %1, %2;" : "=r"(differing) : "r"(a), "r"(b));
  return differing == 0;
}

template <class T>
T load_from(i64 address) {
  // Not __ldg, which is volatile and so could not be shared between pairs.
  return *static_cast<const T*>(__cvta_global_to_generic(address));
}

// Unlike most of libm, these have no branches. A branch anywhere in a function would keep the
// compiler from sharing its steps between the pairs of a tile.

inline float power_of_two(float x) { return exp2f(x); }

/// The hardware's logarithm is not exact at powers of two, where masks tend to round it down.
inline float binary_logarithm(float x) {
  const float close = __log2f(x);
  const float whole = rintf(close);  // A call within the choice would become a branch.
  return (__float_as_uint(x) & 0x7FFFFF) == 0 ? whole : close;
}

/// Less whole turns, which the hardware's sine and cosine lose precision on.
inline float within_half_turn(float x) {
  const float turns = rintf(x * 0.15915494F);
  return fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, x));
}
inline float sine(float x) { return __sinf(within_half_turn(x)); }
inline float cosine(float x) { return __cosf(within_half_turn(x)); }

inline float hyperbolic_tangent(float x) {
  return 1.0F - __fdividef(2.0F, exp2f(x * (2 * kLog2E)) + 1.0F);
}

inline float power(float base, float exponent) {
  const float magnitude = exp2f(exponent * binary_logarithm(fabsf(base)));
  const bool whole = floorf(exponent) == exponent;
  const bool odd = floorf(exponent * 0.5F) != exponent * 0.5F;
  const float of_negative = whole ? (odd ? -magnitude : magnitude) : from_bits(0x7FC00000);
  return (exponent == 0) | (base == 1) ? 1.0F : (base < 0 ? of_negative : magnitude);
}

#else

inline float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float rounded_sum(float a, float b) { return a + b; }
inline bool equal(i32 a, i32 b) { return a == b; }

template <class T>
T load_from(i64 address) {
  return *reinterpret_cast<const T*>(address);
}

// These two avoid libm, so that loops over them are vectorised.

inline float power_of_two(float x) {
  const float bounded = x > -160.0F ? (x < 160.0F ? x : 160.0F) : -160.0F;
  const i32 whole = static_cast<i32>(bounded + 160.5F) - 160;
  const float f = bounded - static_cast<float>(whole);
  // Taylor's series of 2^f, for |f| <= 1/2.
  float series = 1.5252734e-5F;
  series = series * f + 1.5403530e-4F;
  series = series * f + 1.3333558e-3F;
  series = series * f + 9.6181291e-3F;
  series = series * f + 5.5504109e-2F;
  series = series * f + 2.4022651e-1F;
  series = series * f + 6.9314718e-1F;
  series = series * f + 1.0F;
  // Two factors, since 2^whole alone may not be a normal number.
  const i32 half = whole >> 1;
  const float scaled = series * from_bits(static_cast<u32>(half + 127) << 23) *
                       from_bits(static_cast<u32>(whole - half + 127) << 23);
  return __builtin_isnan(x) ? x : scaled;
}

inline float hyperbolic_tangent(float x) {
  const float s = x * x;
  const float near_zero =
      x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835))));
  const float elsewhere = 1.0F - 2.0F / (power_of_two(x * (2 * kLog2E)) + 1.0F);
  return s < 0.09F ? near_zero : elsewhere;
}

inline float binary_logarithm(float x) { return __builtin_log2f(x); }
inline float sine(float x) { return __builtin_sinf(x); }
inline float cosine(float x) { return __builtin_cosf(x); }
inline float power(float base, float exponent) { return __builtin_powf(base, exponent); }

#endif

}  // namespace sparsetile::mask
