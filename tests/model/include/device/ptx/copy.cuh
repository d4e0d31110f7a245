#pragma once

#include "device/ptx/thread.cuh"
#include "device/tensor_map.h"

namespace sparsetile::ptx {

using model::arrive_after_copies;
using model::commit_copies;
using model::copy_async;
using model::prefetch;
using model::wait_for_copies;

class HintedCopier {
 public:
  ST_DEVICE HintedCopier(u32 target, bool /*passes_through*/) : target_(target) {}

  ST_DEVICE void copy(int offset, const void* source, bool present) const {
    copy_async(target_ + offset, source, present);
  }

 private:
  u32 target_;
};

template <int kPending>
ST_DEVICE void wait_for_copy_groups() {
  model::wait_for_copy_groups(kPending);
}

ST_DEVICE const u8* advance(const u8* base, u32 count, u32 bytes) {
  return base + u64{count} * bytes;
}

struct BoxOrigin {
  int at[5];
};

inline constexpr u64 kEvictFirst = 0;
inline constexpr u64 kEvictNormal = 1;

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void prefetch_map(const device::TensorMap& /*map*/) {
  static_assert(kAvailable);
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void tensor_load(u32 target, const device::TensorMap& map, const BoxOrigin& origin,
                           u32 barrier, u64 /*policy*/ = kEvictFirst) {
  static_assert(kAvailable);
  model::tensor_load(target, map, origin.at, barrier);
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void tensor_store(const device::TensorMap& map, const BoxOrigin& origin, u32 source) {
  static_assert(kAvailable);
  model::tensor_store(map, origin.at, source);
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wait_for_tensor_stores() {
  static_assert(kAvailable);
  model::wait_for_tensor_stores();
}

ST_DEVICE void store_hinted(u16* address, u16 value, u64 /*policy*/, bool present) {
  if (present) *address = value;
}

}  // namespace sparsetile::ptx
