#pragma once

// The fused copy under Rope::apply and the KV cache's writes and reads.

#include "rope/kernels/params.h"
#include "sparsetile/tensor.h"

namespace sparsetile::rope {

/// Both are `[rows, heads, columns]`.
Part part_between(const Tensor& source, const Tensor& target, bool rotates);

void move_on_cpu(const Move& move, const FrequencyTable& frequencies);
/// Both need a DeviceScope.
void move_on_gpu(const Move& move, const FrequencyTable& frequencies, int device, void* stream);
void apply_on_gpu(const Move& move, const Spectrum& spectrum, i64 length, int device, void* stream);

}  // namespace sparsetile::rope
