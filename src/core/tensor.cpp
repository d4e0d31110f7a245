#include "core/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/errors.h"

namespace sparsetile {
namespace {

Dims inserted(const Dims& dims, int axis, std::int64_t value) {
  std::array<std::int64_t, Dims::kMaxRank + 1> values{};
  std::copy(dims.begin(), dims.begin() + axis, values.begin());
  values[axis] = value;
  std::copy(dims.begin() + axis, dims.end(), values.begin() + axis + 1);
  return Dims(std::span(values).first(dims.rank() + 1));
}

}  // namespace

Dims::Dims(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) {
    fail("Dims", "a tensor has {} dimensions, expected at most {}", values.size(), kMaxRank);
  }
  std::copy(values.begin(), values.end(), values_.begin());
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

std::int64_t element_count(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::int64_t offset_of(const Dims& shape, const Dims& strides, std::int64_t position) {
  std::int64_t offset = 0;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    offset += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return offset;
}

Dims leading(const Dims& dims) { return Dims(std::span(dims.begin(), dims.end() - 1)); }

Tensor with_unit_axis(const Tensor& tensor, int axis) {
  Tensor view = tensor;
  view.shape = inserted(tensor.shape, axis, 1);
  view.strides = inserted(tensor.strides, axis, 0);
  return view;
}

}  // namespace sparsetile
