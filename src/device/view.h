#pragma once

#include "device/types.h"

namespace sparsetile::device {

enum class Scalar : u8 { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kUInt8, kFloat8E4M3 };

/// A tensor whose type a kernel learns at run time. `data` is null for one that was not given.
template <int kRank>
struct View {
  void* data;
  i64 strides[kRank];  // in elements
  Scalar type;
};

}  // namespace sparsetile::device
