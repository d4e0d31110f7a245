#pragma once

#include "device/tensor_map.h"
#include "sparsetile/tensor.h"

namespace sparsetile::gpu {

inline constexpr int kMaxTensorMapRank = 5;

/// Whether the copy engine can address the view: at most five dimensions, the last contiguous,
/// and the base and every other stride a positive multiple of 16 bytes within the engine's limits.
/// The stride of a dimension of extent 1 does not matter.
bool fits_tensor_map(const Tensor& tensor);

enum class Swizzle : std::uint8_t { kNone, k128Bytes };

/// Describes boxes of `box` elements (outermost first, as shapes are) of a view that fits. Loads
/// give zeros outside the view, and stores drop what lies there. The whole view must
/// be valid memory: a load that gives zeros may read its start. Needs a DeviceScope.
device::TensorMap make_tensor_map(const Tensor& tensor, const Dims& box, Swizzle swizzle);

}  // namespace sparsetile::gpu
