#pragma once

#include "mla/paged_call.h"
#include "mla/plan.h"

namespace sparsetile::test {

/// The GPU's plan for a case with contiguous queries and results. It needs no memory and no card.
mla::Plan plan_of(const PagedCase& spec, const gpu::DeviceFacts& facts);

}  // namespace sparsetile::test
