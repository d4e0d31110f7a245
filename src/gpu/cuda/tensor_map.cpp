#include "gpu/tensor_map.h"

#include <array>

#include "core/tensor.h"
#include "gpu/cuda/driver.h"

namespace sparsetile::gpu {
namespace {

// Values of the driver's enumerations.
constexpr int kNoInterleave = 0;
constexpr int kNoSwizzle = 0;
constexpr int kSwizzle128Bytes = 3;
constexpr int kPromote128Bytes = 2;
constexpr int kFillWithZeros = 0;

/// Copies move bits, so the unsigned integer of the same size stands for every type.
int element_type(int bytes) {
  constexpr int kUint8 = 0;
  constexpr int kUint16 = 1;
  constexpr int kUint32 = 2;
  constexpr int kUint64 = 4;
  return bytes == 1 ? kUint8 : bytes == 2 ? kUint16 : bytes == 4 ? kUint32 : kUint64;
}

[[noreturn]] void refuse(const Tensor& tensor, const Dims& box, std::string_view reason) {
  fail<DeviceError>("cuda", "no tensor map for boxes {} of {} {} with strides {}: {}",
                    to_string(box), to_string(tensor.dtype), to_string(tensor.shape),
                    to_string(tensor.strides), reason);
}

}  // namespace

device::TensorMap make_tensor_map(const Tensor& tensor, const Dims& box, Swizzle swizzle) {
  const int rank = tensor.rank();
  if (box.rank() != rank || !fits_tensor_map(tensor)) {
    refuse(tensor, box, "the copy engine cannot address them");
  }
  // The driver lists dimensions innermost first, and checks even the strides that are never used.
  constexpr std::int64_t kUnusedStrideBytes = 16;
  const int element_bytes = size_of(tensor.dtype);
  std::array<std::uint64_t, kMaxTensorMapRank> extents{};
  std::array<std::uint64_t, kMaxTensorMapRank> stride_bytes{};
  std::array<std::uint32_t, kMaxTensorMapRank> box_extents{};
  std::array<std::uint32_t, kMaxTensorMapRank> steps{};
  for (int dim = 0; dim < rank; ++dim) {
    const int axis = rank - 1 - dim;
    extents[dim] = tensor.shape[axis];
    stride_bytes[dim] =
        extents[dim] == 1 ? kUnusedStrideBytes : tensor.strides[axis] * element_bytes;
    box_extents[dim] = box[axis];
    steps[dim] = 1;
  }

  alignas(128) device::TensorMap map{};
  const Driver& cuda = driver();
  const int status = cuda.encode_tensor_map.status(
      &map, element_type(element_bytes), rank, tensor.data, extents.data(), &stride_bytes[1],
      box_extents.data(), steps.data(), kNoInterleave,
      swizzle == Swizzle::k128Bytes ? kSwizzle128Bytes : kNoSwizzle, kPromote128Bytes,
      kFillWithZeros);
  if (status != 0) {
    refuse(tensor, box, describe_status(cuda.library, status));
  }
  // A copy, since a returned local may be built in the caller's less aligned storage.
  return device::TensorMap(map);
}

}  // namespace sparsetile::gpu
