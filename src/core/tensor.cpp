#include "core/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/errors.h"

namespace sparsetile {

void Dims::refuse_rank(std::size_t rank) {
  fail("Dims", "a tensor has {} dimensions, expected at most {}", rank, kMaxRank);
}

Tensor Tensor::contiguous(const void* data, DType dtype, const Dims& shape, Device device) {
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(shape[axis], 1), &stride)) {
      fail("Tensor", "shape {} has more elements than 64 bits count", to_string(shape));
    }
  }
  return {const_cast<void*>(data), dtype, shape, strides, device};
}

std::string_view to_string(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kFloat32:
      return "float32";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      return "int64";
    case DType::kUInt8:
      return "uint8";
    case DType::kFloat8E4M3:
      return "float8_e4m3fn";
    case DType::kBool:
      return "bool";
    case DType::kInt8:
      return "int8";
    case DType::kInt16:
      return "int16";
    case DType::kFloat64:
      return "float64";
  }
  return "an unknown type";
}

std::string to_string(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

std::string to_string(const Dims& dims) { return fmt::format("[{}]", fmt::join(dims, ", ")); }

std::int64_t offset_of(const Dims& shape, const Dims& strides, std::int64_t position) {
  std::int64_t offset = 0;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    offset += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return offset;
}

}  // namespace sparsetile
