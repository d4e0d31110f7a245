#pragma once

#include "sparsetile/tensor.h"

namespace sparsetile::layout {

/// Queues a copy between two views of one shape and a 16-bit type, with any strides. They lie on
/// one GPU, have at least one dimension and do not overlap. Needs a DeviceScope.
void copy_on_gpu(const Tensor& source, const Tensor& target, void* stream);

}  // namespace sparsetile::layout
