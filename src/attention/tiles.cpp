// Tile sizes, from the head sizes and the card.

#include <initializer_list>
#include <utility>

#include "attention/plan.h"
#include "core/errors.h"

namespace sparsetile::attn {
namespace {

constexpr int kDepthMultiple = 32;
constexpr int kMaxWidth = 256;
constexpr int kFewestStepKeys = 32;
constexpr int kFewestHeldRows = 32;

/// Gives a stage more to each of the rings in turn, if it fits.
void deepen(Tiles& tiles, std::initializer_list<int*> rings, int shared_bytes) {
  for (int* stages : rings) {
    ++*stages;
    if (tiles.shared_bytes() > shared_bytes) --*stages;
  }
}

Tiles hopper_tiles(Tiles tiles, int shared_bytes) {
  // Of a consumer thread's registers, those that fragments may take: out and the scores in float32,
  // and two steps' weights in 16 bits.
  constexpr int kFragmentRegisters = 192;
  const auto fits = [&] {
    return tiles.shared_bytes() <= shared_bytes &&
           tiles.width / 2 + tiles.keys <= kFragmentRegisters;
  };
  while (!fits() && tiles.keys > kFewestStepKeys) tiles.keys /= 2;
  if (!fits()) tiles.value_stages = 1;
  if (!fits()) tiles.key_stages = 1;
  deepen(tiles, {&tiles.query_stages, &tiles.key_stages, &tiles.value_stages}, shared_bytes);
  return tiles;
}

/// A thread has 168 registers in a block of 12 warps, and 255 in one of 8 or fewer. These are for
/// out and the scores in float32, and the weights in 16 bits.
bool fits_portable_registers(const Tiles& tiles) {
  return tiles.width / 2 + tiles.keys / 2 + tiles.keys / 4 <=
         (tiles.rows == kMostTileRows ? 128 : 176);
}

/// The most keys that fit with the tiles' rows and stages.
bool fit_portable_keys(Tiles& tiles, int shared_bytes) {
  for (tiles.keys = kMostStepKeys; tiles.keys >= kFewestStepKeys; tiles.keys /= 2) {
    for (const bool stages_in_queries : {false, true}) {
      tiles.stages_in_queries = stages_in_queries;
      if (tiles.shared_bytes() <= shared_bytes && fits_portable_registers(tiles)) return true;
    }
  }
  return false;
}

/// Rows count for most, since they are the warps, and then loading ahead.
Tiles portable_tiles(Tiles tiles, int shared_bytes) {
  for (; tiles.rows >= kFewestHeldRows; tiles.rows /= 2) {
    for (const auto& [key_stages, value_stages] : {std::pair{2, 2}, {2, 1}, {1, 1}}) {
      tiles.key_stages = key_stages;
      tiles.value_stages = value_stages;
      if (!fit_portable_keys(tiles, shared_bytes)) continue;
      if (!tiles.stages_in_queries) deepen(tiles, {&tiles.query_stages}, shared_bytes);
      deepen(tiles, {&tiles.key_stages, &tiles.value_stages}, shared_bytes);
      return tiles;
    }
  }
  fail<Unsupported>("attention", "a head of {} does not fit the card's {} bytes of shared memory",
                    tiles.depth, shared_bytes);
}

}  // namespace

Tiles plan_tiles(const Variant& variant) {
  const int parts = ceil_div(variant.value_dim, kMaxWidth);
  const Tiles wanted{.depth = round_up(variant.head_dim, kDepthMultiple),
                     .width = round_up(ceil_div(variant.value_dim, parts), device::kSlabColumns),
                     .keys = kMostStepKeys,
                     .query_stages = 1,
                     .key_stages = 2,
                     .value_stages = 2,
                     .holds_frequencies = variant.rotated};
  return variant.architecture == gpu::kHopper ? hopper_tiles(wanted, variant.shared_bytes)
                                              : portable_tiles(wanted, variant.shared_bytes);
}

}  // namespace sparsetile::attn
