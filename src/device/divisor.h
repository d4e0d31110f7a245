#pragma once

#include "device/types.h"

namespace sparsetile::device {

/// Divides numbers below 2^31 with one multiplication. The host makes it, and kernels use it.
struct Divisor {
  u32 value;
  u32 magic;
  u32 shift;

  /// `value` is from 1 to 2^31.
  static constexpr Divisor of(u32 value) {
    u32 shift = 31;
    while ((u64{1} << (shift - 31)) < value) ++shift;
    return {value, static_cast<u32>(((u64{1} << shift) + value - 1) / value), shift};
  }

  constexpr u32 divide(u32 number) const { return static_cast<u32>(u64{number} * magic >> shift); }
  constexpr u32 remainder(u32 number) const { return number - divide(number) * value; }
};

}  // namespace sparsetile::device
