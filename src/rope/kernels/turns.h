#pragma once

// Angles in fixed point, for the host and kernels alike. A frequency counts 2^-64 turns a position,
// so its product with any position wraps to the right angle. In float32 that product is off by a
// tenth of a radian at position two million.

#include "device/types.h"

namespace sparsetile::rope {

struct alignas(8) Phase {
  float cos;
  float sin;
};

/// Within 1e-7.
constexpr Phase phase_at(i64 position, u64 frequency) {
  const auto angle = static_cast<u32>(static_cast<u64>(position) * frequency >> 32);
  const u32 quarter = (angle + (1U << 29)) >> 30;
  const float x = static_cast<float>(static_cast<i32>(angle - (quarter << 30))) *
                  (6.283185307179586F / 4294967296.0F);
  const float y = x * x;
  const float sin =
      x + x * y * (-1.0F / 6 + y * (1.0F / 120 + y * (-1.0F / 5040 + y * (1.0F / 362880))));
  const float cos = 1 + y * (-0.5F + y * (1.0F / 24 + y * (-1.0F / 720 + y * (1.0F / 40320))));
  const Phase turned = (quarter & 1) != 0 ? Phase{-sin, cos} : Phase{cos, sin};
  return (quarter & 2) != 0 ? Phase{-turned.cos, -turned.sin} : turned;
}

}  // namespace sparsetile::rope
