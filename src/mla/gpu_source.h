#pragma once

// A source of keys as the kernels take it.

#include "mla/kernels/params.h"
#include "mla/problem.h"

namespace sparsetile::mla {

Keys keys_of(const Source& source);
Picks picks_of(const Source& source);

}  // namespace sparsetile::mla
