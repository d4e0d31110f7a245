#pragma once

// A source of keys as the kernels take it.

#include "mla/kernels/params.h"
#include "mla/problem.h"

namespace sparsetile::mla {

Keys keys_of(const Source& source);
Picks picks_of(const Source& source);

/// Sets `params.pages` and `params.box_keys`, if the source is read in runs that the copy engine
/// can address. Needs a DeviceScope.
void map_pages(const Source& source, AttentionParams& params);

}  // namespace sparsetile::mla
