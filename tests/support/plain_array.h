#pragma once

#include <vector>

#include "core/tensor.h"
#include "gpu/memory.h"
#include "sparsetile/mask.h"

namespace sparsetile::test {

/// A contiguous array of any type on either device, for tables and block lists.
class PlainArray {
 public:
  PlainArray() = default;

  template <class T>
  PlainArray(const std::vector<T>& values, DType dtype, const Dims& shape, Device device)
      : host_(reinterpret_cast<const std::byte*>(values.data()),
              reinterpret_cast<const std::byte*>(values.data() + values.size())),
        tensor_(Tensor::contiguous(host_.data(), dtype, shape, device)) {
    if (device.type == DeviceType::kCpu || host_.empty()) return;
    on_gpu_ = gpu::Buffer(device.index, host_.size());
    gpu::copy_to_device(device.index, on_gpu_.data(), host_.data(), host_.size());
    tensor_.data = on_gpu_.data();
  }

  template <class T>
  PlainArray(const std::vector<T>& values, DType dtype, Device device)
      : PlainArray(values, dtype, {std::ssize(values)}, device) {}

  /// Memory for a BlockMask, with every bit set.
  static PlainArray lists(const MaskShape& shape, Device device) {
    return {std::vector<std::int32_t>(block_mask_words(shape), -1), DType::kInt32, device};
  }

  const Tensor& tensor() const { return tensor_; }

 private:
  std::vector<std::byte> host_;
  Tensor tensor_;
  gpu::Buffer on_gpu_;
};

}  // namespace sparsetile::test
