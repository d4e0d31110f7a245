#pragma once

#include <vector>

#include "sparsetile/moe.h"

namespace sparsetile::test {

/// A local group on the GPU whose nodes cannot reach one another's windows, as between machines.
/// Their messages go through the host. Unless it `keeps_order`, only kernels wait for other ranks.
std::vector<moe::Rank> split_group(int ranks, const moe::GroupOptions& options,
                                   bool keeps_order = true);

}  // namespace sparsetile::test
