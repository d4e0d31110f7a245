#pragma once

// Asynchronous copies between global and shared memory.

#include "device/ptx/thread.cuh"
#include "device/tensor_map.h"

namespace sparsetile::ptx {

/// `base + count * bytes`, in one instruction: the compiler would split `base` into its terms.
ST_DEVICE const u8* advance(const u8* base, u32 count, u32 bytes) {
  const u8* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(count), "r"(bytes), "l"(base));
  return address;
}

/// Copies 16 aligned bytes, or writes zeros without reading `source`.
ST_DEVICE void copy_async(u32 target, const void* source, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; "
      "}" ::"r"(target),
      "l"(source), "r"(static_cast<u32>(present))
      : "memory");
}

/// As copy_async, with an L2 policy: data that `passes_through` displaces nothing else. The whole
/// warp makes one, and all lanes agree on the policy.
class HintedCopier {
 public:
  /// The shuffle hides how `target` was made. With a hint, ptxas 13.0 turns an address that has a
  /// uniform term into an illegal instruction.
  ST_DEVICE HintedCopier(u32 target, bool passes_through)
      : target_(shuffle(target, thread_index())) {
    u64 normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    if (!passes_through) policy_ = normal;
  }

  /// `offset` from the target must be a constant once loops are unrolled.
  ST_DEVICE void copy(int offset, const void* source, bool present) const {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0;"
        " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, %3; }" ::"r"(
            target_ + offset),
        "l"(source), "r"(static_cast<u32>(present)), "l"(policy_)
        : "memory");
  }

 private:
  u32 target_;
  u64 policy_;
};

/// One arrival on the mbarrier, once this thread's earlier copy_async calls have landed.
ST_DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Waits until this thread's copy_async calls have landed.
ST_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Makes a group of this thread's copy_async calls since the last one. It may be empty.
ST_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but the latest `kPending` of this thread's groups have landed.
template <int kPending>
ST_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A hint to bring a line into L2. The address must be valid.
ST_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The first element of a box of a five-dimensional tensor, outermost first.
struct BoxOrigin {
  int at[5];
};

/// The L2 policy for data that passes once, so that it does not displace the keys.
inline constexpr u64 kEvictFirst = 0x12F0000000000000;
inline constexpr u64 kEvictNormal = 0x1000000000000000;

/// A hint to fetch a map before its first use.
template <bool kAvailable = device::kIsHopper>
ST_DEVICE void prefetch_map(const device::TensorMap& map) {
  static_assert(kAvailable);
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Loads a box, and counts all its bytes, those outside the tensor too, on the mbarrier.
template <bool kAvailable = device::kIsHopper>
ST_DEVICE void tensor_load(u32 target, const device::TensorMap& map, const BoxOrigin& origin,
                           u32 barrier, u64 policy = kEvictFirst) {
  static_assert(kAvailable);
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(target),
      "l"(&map), "r"(origin.at[4]), "r"(origin.at[3]), "r"(origin.at[2]), "r"(origin.at[1]),
      "r"(origin.at[0]), "r"(barrier), "l"(policy)
      : "memory");
}

template <bool kAvailable = device::kIsHopper>
ST_DEVICE void tensor_store(const device::TensorMap& map, const BoxOrigin& origin, u32 source) {
  static_assert(kAvailable);
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4, %5}], [%6], %7;" ::"l"(&map),
      "r"(origin.at[4]), "r"(origin.at[3]), "r"(origin.at[2]), "r"(origin.at[1]), "r"(origin.at[0]),
      "r"(source), "l"(kEvictFirst)
      : "memory");
}

/// Waits until this thread's tensor stores have read their shared memory.
template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wait_for_tensor_stores() {
  static_assert(kAvailable);
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Stores to global memory with an L2 policy, if `present`. A branch around it would make ptxas
/// take the surrounding loop as divergent.
ST_DEVICE void store_hinted(u16* address, u16 value, u64 policy, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.L2::cache_hint.b16 [%0], %1, %2; }" ::"l"(
          address),
      "h"(value), "l"(policy), "r"(static_cast<u32>(present)));
}

}  // namespace sparsetile::ptx
