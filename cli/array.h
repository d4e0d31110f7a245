#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "gpu/memory.h"
#include "sparsetile/tensor.h"

namespace sparsetile::cli {

/// A row-major tensor that owns its memory, on either device.
class Array {
 public:
  /// Writes `count` elements from `first` on to host memory at `target`.
  using Producer = std::function<void(std::int64_t first, std::int64_t count, void* target)>;

  Array(DType dtype, const Dims& shape, Device device);

  const Tensor& tensor() const { return tensor_; }

  /// Sets every element. `produce` is called from several threads, a piece at a time, so a GPU
  /// array needs no whole copy on the host.
  void fill(const Producer& produce);

  /// Sets every bit, which is NaN in each floating type.
  void poison();

  std::vector<std::byte> read(std::int64_t first, std::int64_t count) const;
  std::vector<float> read_floats(std::int64_t first, std::int64_t count) const;

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };

  std::byte* address_of(std::int64_t element) const;

  std::unique_ptr<std::byte, Free> host_;
  gpu::Buffer buffer_;
  Tensor tensor_;
};

/// The scratch memory of a call, which the CPU does not need.
class Workspace {
 public:
  Workspace() = default;
  Workspace(Device device, std::size_t bytes)
      : buffer_(bytes == 0 ? gpu::Buffer() : gpu::Buffer(device.index, bytes)) {}

  Context context(void* stream) const { return {stream, buffer_.data(), buffer_.bytes()}; }

 private:
  gpu::Buffer buffer_;
};

}  // namespace sparsetile::cli
