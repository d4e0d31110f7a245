#pragma once

// Python's arithmetic, written apart from the library's: 128-bit integers, wrapped to 64.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>

namespace sparsetile::test::python {

using Wide = __int128;

inline Wide floor_divide(Wide a, Wide b) {
  if (b == 0) return 0;
  if (b < 0) return floor_divide(-a, -b);
  return a >= 0 ? a / b : -((-a + b - 1) / b);
}

/// A binary step on integers, by name.
inline std::int64_t of_integers(std::string_view name, Wide a, Wide b) {
  const auto wide = [&]() -> Wide {
    const bool shifts_out = b < 0 || b > 63;
    if (name == "add") return a + b;
    if (name == "sub") return a - b;
    if (name == "mul") return a * b;
    if (name == "floordiv") return floor_divide(a, b);
    if (name == "mod") return b == 0 ? 0 : a - b * floor_divide(a, b);
    if (name == "lshift") return shifts_out ? 0 : a * (Wide{1} << b);
    if (name == "rshift") return floor_divide(a, Wide{1} << (shifts_out ? 64 : b));
    if (name == "and") return a & b;
    if (name == "or") return a | b;
    if (name == "xor") return a ^ b;
    if (name == "minimum") return std::min(a, b);
    if (name == "maximum") return std::max(a, b);
    if (name == "eq") return a == b;
    if (name == "ne") return a != b;
    if (name == "lt") return a < b;
    if (name == "le") return a <= b;
    return name == "gt" ? a > b : a >= b;
  };
  return static_cast<std::int64_t>(wide());
}

inline std::int64_t to_integer(double a) {
  if (std::isnan(a)) return 0;
  return static_cast<std::int64_t>(std::clamp<long double>(std::trunc(a), INT64_MIN, INT64_MAX));
}

}  // namespace sparsetile::test::python
