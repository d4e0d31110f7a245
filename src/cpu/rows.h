#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/tensor.h"
#include "cpu/kernels.h"
#include "cpu/prefetcher.h"

namespace sparsetile::cpu {

/// The address of the element at `offset`.
inline void* address_of(const Tensor& tensor, std::int64_t offset) {
  return static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype);
}

/// What a tensor's last dimension looks like in memory.
struct RowFormat {
  DType dtype;
  std::int64_t size;
  std::int64_t step;

  /// How much of a row is worth fetching ahead.
  std::int64_t contiguous_bytes() const { return (step == 1 ? size : 1) * size_of(dtype); }

  static RowFormat of(const Tensor& tensor) {
    return {.dtype = tensor.dtype, .size = tensor.shape.back(), .step = tensor.strides.back()};
  }
};

inline void load_row(const Kernels& kernels, const RowFormat& format, const void* row, float* to) {
  if (format.step == 1) return kernels.widen(format.dtype, row, format.size, to);
  for (std::int64_t i = 0; i < format.size; ++i) {
    to[i] = load_float(row, format.dtype, i * format.step);
  }
}

/// Stores `factor * from`, rounded to nearest even.
inline void store_row(const Kernels& kernels, const float* from, float factor,
                      const RowFormat& format, void* row) {
  if (format.step == 1) return kernels.narrow(from, factor, format.size, format.dtype, row);
  for (std::int64_t i = 0; i < format.size; ++i) {
    store_float(row, format.dtype, i * format.step, factor * from[i]);
  }
}

/// Floats that start on a cache line, all zero at first.
class AlignedFloats {
 public:
  explicit AlignedFloats(std::int64_t count) : lines_(ceil_div(count, kLineFloats)) {}

  float* data() { return reinterpret_cast<float*>(lines_.data()); }
  const float* data() const { return reinterpret_cast<const float*>(lines_.data()); }

 private:
  static constexpr std::int64_t kLineFloats = kCacheLine / sizeof(float);
  struct alignas(kCacheLine) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

}  // namespace sparsetile::cpu
