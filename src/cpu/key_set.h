#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace sparsetile::cpu {

/// The most keys of one step of attention.
inline constexpr int kTileKeys = 64;
/// A tile's lists of rows are padded to a multiple of this, with rows of zeros.
inline constexpr int kKeyMultiple = 8;

/// A bit for each key of a tile.
using KeySet = std::uint64_t;

/// The bounds may lie outside the tile, or in the wrong order.
constexpr KeySet keys_between(std::int64_t begin, std::int64_t end) {
  const auto below = [](std::int64_t key) {
    return key >= kTileKeys ? ~KeySet{0} : (KeySet{1} << std::max<std::int64_t>(key, 0)) - 1;
  };
  return below(end) & ~below(begin);
}

struct KeyExtent {
  int begin;
  int end;
};

/// A run that holds `keys`, which are some. Each keeps its place in a group of kKeyMultiple, so
/// leaving out the rest of the tile changes the order of no sum.
constexpr KeyExtent extent_of(KeySet keys) {
  return {.begin = std::countr_zero(keys) / kKeyMultiple * kKeyMultiple,
          .end = kTileKeys - std::countl_zero(keys)};
}

}  // namespace sparsetile::cpu
