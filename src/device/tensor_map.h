#pragma once

#include "device/types.h"

namespace sparsetile::device {

/// The driver's opaque description of a tensor for the copy engine (TMA).
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace sparsetile::device
