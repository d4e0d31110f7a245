#pragma once

#include "device/ptx/thread.cuh"
#include "device/tensor_map.h"

namespace sparsetile::ptx {

using model::arrive_after_copies;
using model::copy_async;
using model::prefetch;
using model::wait_for_copies;
using model::wait_for_tensor_stores;

ST_DEVICE const u8* advance(const u8* base, u32 count, u32 bytes) {
  return base + u64{count} * bytes;
}

struct BoxOrigin {
  int at[5];
};

inline constexpr u64 kEvictFirst = 0;
inline constexpr u64 kEvictNormal = 1;

ST_DEVICE void tensor_load(u32 target, const device::TensorMap& map, const BoxOrigin& origin,
                           u32 barrier, u64 /*policy*/ = kEvictFirst) {
  model::tensor_load(target, map, origin.at, barrier);
}

ST_DEVICE void tensor_store(const device::TensorMap& map, const BoxOrigin& origin, u32 source) {
  model::tensor_store(map, origin.at, source);
}

}  // namespace sparsetile::ptx
