#pragma once

#include "rope/kernels/spectrum.h"
#include "sparsetile/rope.h"

namespace sparsetile::rope {

/// Checks the parameters, and works out what they stand for.
Spectrum make_spectrum(std::int64_t head_dim, const RopeParameters& parameters,
                       const RopeOptions& options);

}  // namespace sparsetile::rope
