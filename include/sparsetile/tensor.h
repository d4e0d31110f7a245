#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "sparsetile/export.h"

namespace sparsetile {

enum class DType : std::uint8_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kInt32,
  kInt64,
  /// Raw bytes, as FP8 pages are held.
  kUInt8,
  /// OCP e4m3 (`float8_e4m3fn`): no infinities, and at most 448.
  kFloat8E4M3,
  // Only tables and block masks take these. A bool is a byte.
  kBool,
  kInt8,
  kInt16,
  kFloat64,
};

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// The extents or strides of a tensor, outermost first.
class SPARSETILE_API Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  /// Throws InvalidArgument for more than kMaxRank values.
  explicit Dims(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
    if (values.size() > kMaxRank) refuse_rank(values.size());
    // A fixed count, since a call of memcpy would take longer than the copy.
    for (int axis = 0; axis < kMaxRank; ++axis) values_[axis] = axis < rank_ ? values[axis] : 0;
  }
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span<const std::int64_t>(values.begin(), values.size())) {}

  int rank() const { return rank_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t back() const { return values_[rank_ - 1]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }

  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  [[noreturn]] static void refuse_rank(std::size_t rank);

  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A view of memory that the caller owns. Strides count elements, and may be zero or negative.
struct SPARSETILE_API Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;
  Device device;

  /// A row-major view. Operations write only to their results, so `data` may be const elsewhere.
  static Tensor contiguous(const void* data, DType dtype, const Dims& shape, Device device = {});

  int rank() const { return shape.rank(); }
};

/// Where a GPU call is queued and the scratch memory it may use. CPU calls ignore it.
struct Context {
  /// A `cudaStream_t` or `CUstream`; null is the default stream.
  void* stream = nullptr;
  /// Device memory of any content, 16-byte aligned, in use until the stream has passed the call.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

}  // namespace sparsetile
