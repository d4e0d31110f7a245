#pragma once

#include <optional>

#include "device/view.h"
#include "sparsetile/tensor.h"

namespace sparsetile::gpu {

/// A tensor of rank kRank as a kernel parameter.
template <int kRank>
device::View<kRank> make_view(const Tensor& tensor) {
  static_assert(static_cast<int>(DType::kBFloat16) == static_cast<int>(device::Scalar::kBFloat16) &&
                static_cast<int>(DType::kFloat8E4M3) ==
                    static_cast<int>(device::Scalar::kFloat8E4M3));
  device::View<kRank> view{tensor.data, {}, static_cast<device::Scalar>(tensor.dtype)};
  for (int axis = 0; axis < kRank; ++axis) {
    view.strides[axis] = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
  }
  return view;
}

template <int kRank>
device::View<kRank> make_view(const std::optional<Tensor>& tensor) {
  return tensor ? make_view<kRank>(*tensor) : device::View<kRank>{};
}

}  // namespace sparsetile::gpu
