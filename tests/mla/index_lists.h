#pragma once

#include "mla/case.h"

namespace sparsetile::test {

/// Fills `indices [B, S, G, K]` with the case's pattern.
void fill_index_lists(const Case& spec, Random& random, Array& indices);

}  // namespace sparsetile::test
