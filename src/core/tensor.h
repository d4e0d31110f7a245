#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "sparsetile/tensor.h"

namespace sparsetile {

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      return 8;
  }
  return 0;
}

constexpr bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

std::string_view to_string(DType dtype);
std::string to_string(Device device);
std::string to_string(const Dims& dims);

std::int64_t element_count(const Dims& shape);

/// The same view with a dimension of extent 1 before `axis`.
Tensor with_unit_axis(const Tensor& tensor, int axis);

}  // namespace sparsetile
