#pragma once

#include <array>

#include "device/tensor_map.h"
#include "device/types.h"

namespace sparsetile::model {

/// What the model keeps in a TensorMap's opaque bytes. Dimensions are outermost first.
struct TensorLayout {
  static constexpr int kRank = 5;
  static constexpr u32 kMark = 0x7E2503A9;

  u8* base = nullptr;
  std::array<i64, kRank> extents{};
  std::array<i64, kRank> stride_bytes{};
  std::array<int, kRank> box{};
  int element_bytes = 0;
  bool swizzle = false;
  u32 mark = kMark;
};

static_assert(sizeof(TensorLayout) <= sizeof(device::TensorMap));

}  // namespace sparsetile::model
