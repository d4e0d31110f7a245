#pragma once

// The rotation of keys inside attention, by its definition.

#include <cstdint>
#include <vector>

#include "attention/call.h"

namespace sparsetile::test::attn {

/// Key `j` of sequence `b`, rotated and then rounded to the queries' type.
std::vector<float> rotated(const Call& call, std::int64_t b, const Extent& extent, std::int64_t j,
                           std::vector<float> key);

/// Draws again each key that lies so near a tie, once rotated, that the last bits of a sine would
/// decide its rounding. One such number can move `lse` by more than the accuracy rule allows. A
/// shared page is safe for the last sequence that has it.
void avoid_rounding_ties(Call& call, Random& random);

}  // namespace sparsetile::test::attn
