#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "sparsetile/tensor.h"

namespace sparsetile {

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kInt8:
    case DType::kUInt8:
    case DType::kFloat8E4M3:
      return 1;
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kInt16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
  }
  return 0;
}

constexpr bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

constexpr bool is_floating(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

/// Element `offset` of an array of either integer type.
inline std::int64_t load_integer(const void* data, DType dtype, std::int64_t offset) {
  return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[offset]
                                : static_cast<const std::int64_t*>(data)[offset];
}

/// The element at `indices` of a tensor of either integer type, in host memory.
template <class... Indices>
std::int64_t integer_at(const Tensor& tensor, Indices... indices) {
  std::int64_t offset = 0;
  int axis = 0;
  ((offset += indices * tensor.strides[axis++]), ...);
  return load_integer(tensor.data, tensor.dtype, offset);
}

std::string_view to_string(DType dtype);
std::string to_string(Device device);
std::string to_string(const Dims& dims);

inline std::int64_t element_count(const Dims& shape) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count *= extent;
  return count;
}

/// The offset of the element of `shape` that is `position`th in row-major order. `strides` may
/// have more dimensions than `shape`; the leading ones count.
std::int64_t offset_of(const Dims& shape, const Dims& strides, std::int64_t position);

/// `dims` without its last value.
inline Dims leading(const Dims& dims) { return Dims(std::span(dims.begin(), dims.end() - 1)); }

/// `dims` with `value` before `axis`.
inline Dims inserted(const Dims& dims, int axis, std::int64_t value) {
  std::array<std::int64_t, Dims::kMaxRank + 1> values{};
  for (int from = 0; from < dims.rank(); ++from) values[from < axis ? from : from + 1] = dims[from];
  values[axis] = value;
  return Dims(std::span(values).first(dims.rank() + 1));
}

/// The same view with a dimension of extent 1 before `axis`.
inline Tensor with_unit_axis(const Tensor& tensor, int axis) {
  return {tensor.data, tensor.dtype, inserted(tensor.shape, axis, 1),
          inserted(tensor.strides, axis, 0), tensor.device};
}

}  // namespace sparsetile
