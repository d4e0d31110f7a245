#pragma once

#include "device/ptx/mbarrier.cuh"
#include "device/shared_layout.h"
#include "device/warp.cuh"

namespace sparsetile::device {

/// A ring of buffers between writers and readers. Both sides count steps from 0, and step `n`
/// uses stage `n % kStages`: acquire, write, publish; wait, read, release.
template <int kStages>
class Pipeline {
 public:
  template <int kCapacity>
  ST_DEVICE Pipeline(u64 (&full)[kCapacity], u64 (&empty)[kCapacity])
      : full_(ptx::shared_address(full)), empty_(ptx::shared_address(empty)) {
    static_assert(kStages <= kCapacity);
  }

  template <int kCapacity>
  ST_DEVICE explicit Pipeline(PipelineBarriers<kCapacity>& barriers)
      : Pipeline(barriers.full, barriers.empty) {}

  /// The same ring, with `change` applied to its addresses.
  template <class Change>
  ST_DEVICE Pipeline with_addresses(const Change& change) const {
    Pipeline ring = *this;
    ring.full_ = change(full_);
    ring.empty_ = ring.full_ + (empty_ - full_);
    return ring;
  }

  /// One thread calls it, before a block-wide barrier.
  ST_DEVICE void init(int full_arrivals, int releasing_warps) const {
    init_full(full_arrivals);
    for (u32 step = 0; step < kStages; ++step)
      ptx::mbarrier_init(empty_barrier(step), releasing_warps);
  }

  /// For a pipeline that shares another's empty barriers.
  ST_DEVICE void init_full(int arrivals) const {
    for (u32 step = 0; step < kStages; ++step) ptx::mbarrier_init(full_barrier(step), arrivals);
  }

  ST_DEVICE static u32 stage(u32 step) { return step % kStages; }
  /// For writers whose copies signal the barrier themselves.
  ST_DEVICE u32 full_barrier(u32 step) const { return full_ + stage(step) * sizeof(u64); }

  ST_DEVICE void acquire(u32 step) const { ptx::mbarrier_wait(empty_barrier(step), lap(step) ^ 1); }
  ST_DEVICE void wait(u32 step) const { ptx::mbarrier_wait(full_barrier(step), lap(step)); }
  /// Stands for `wait` if it gives true. Its answer can be on its way during other work.
  ST_DEVICE bool has(u32 step) const { return ptx::mbarrier_test(full_barrier(step), lap(step)); }
  // A whole warp calls these, and counts as one arrival.
  ST_DEVICE void publish(u32 step) const { ptx::mbarrier_arrive_as_warp(full_barrier(step)); }
  ST_DEVICE void release(u32 step) const { ptx::mbarrier_arrive_as_warp(empty_barrier(step)); }

 private:
  ST_DEVICE static u32 lap(u32 step) { return step / kStages % 2; }
  ST_DEVICE u32 empty_barrier(u32 step) const { return empty_ + stage(step) * sizeof(u64); }

  u32 full_;
  u32 empty_;
};

}  // namespace sparsetile::device
