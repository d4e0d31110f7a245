#pragma once

#include "device/view.h"

namespace sparsetile::mask {

/// A Batch as a kernel parameter.
struct DeviceBatch {
  device::View<1> q_starts;
  device::View<1> kv_starts;
  device::View<1> kv_lengths;
  device::View<1> q_offsets;
  i32 count;
  i32 queries;
  i32 keys;
  i32 q_offset;
  /// Without `q_offsets`: the last query stands at the last key, and `q_offset` is not used.
  bool aligns_ends;
};

}  // namespace sparsetile::mask
