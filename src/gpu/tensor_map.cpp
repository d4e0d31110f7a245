#include "gpu/tensor_map.h"

#include <cstdint>

#include "core/tensor.h"

namespace sparsetile::gpu {
namespace {

constexpr int kAlignment = 16;
// The engine takes extents of up to 2**32, but a kernel's coordinates are signed 32-bit numbers.
constexpr std::int64_t kMaxExtent = std::int64_t{1} << 31;
constexpr std::int64_t kStrideBytesLimit = std::int64_t{1} << 40;

}  // namespace

bool fits_tensor_map(const Tensor& tensor) {
  const int rank = tensor.rank();
  if (rank < 1 || rank > kMaxTensorMapRank ||
      reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment != 0) {
    return false;
  }
  const int element_bytes = size_of(tensor.dtype);
  for (int axis = 0; axis < rank; ++axis) {
    const std::int64_t extent = tensor.shape[axis];
    const std::int64_t stride = tensor.strides[axis];
    const bool stride_fits = axis == rank - 1
                                 ? stride == 1
                                 : stride > 0 && stride < kStrideBytesLimit / element_bytes &&
                                       stride * element_bytes % kAlignment == 0;
    if (extent < 1 || extent > kMaxExtent || (extent > 1 && !stride_fits)) {
      return false;
    }
  }
  return true;
}

}  // namespace sparsetile::gpu
