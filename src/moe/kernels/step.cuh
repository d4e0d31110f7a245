#pragma once

// How the kernels of different ranks keep step. Each block first waits, with a deadline, until its
// peers have finished an earlier kernel. The block that ends last tells them that this one is
// finished. No kernel waits after it has told, and no block waits for another of its kernel.

#include "device/ptx/grid.cuh"
#include "device/ptx/signal.cuh"
#include "device/warp.cuh"
#include "moe/kernels/params.h"
#include "moe/kernels/reduce_parts.cuh"

namespace sparsetile::moe {

using device::lane_index;

ST_DEVICE bool any_in_block(bool vote) { return ptx::sync_threads_any(1, kStepThreads, vote); }

ST_DEVICE bool leads_grid() { return ptx::block_index() == 0 && ptx::thread_index() == 0; }

template <class T>
ST_DEVICE T* shuffle_pointer(T* pointer, int source_lane) {
  return reinterpret_cast<T*>(shuffle_wide(reinterpret_cast<u64>(pointer), source_lane));
}

ST_DEVICE u32 warp_max(u32 value) {
  ST_UNROLL
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const u32 other = ptx::shuffle_xor(value, distance);
    value = other > value ? other : value;
  }
  return value;
}

ST_DEVICE Stamp& stamp_before(u8* rows) { return reinterpret_cast<Stamp*>(rows)[-1]; }

ST_DEVICE void keep_first(u64* word, Fault fault) {
  if (ptx::load_signal(word) == 0) ptx::store_signal(word, fault.bits);
}

/// Ends the group for this rank, its host, and the peers that it can reach.
ST_DEVICE void declare_failure(const GroupShape& shape, Fault fault) {
  keep_first(&shape.control->failure, fault);
  const Fault first{ptx::load_signal(&shape.control->failure)};
  keep_first(&shape.status->fatal, first);
  ST_NO_UNROLL
  for (int rank = 0; rank < shape.ranks; ++rank) {
    if (Control* const peer = shape.peers[rank].control) keep_first(&peer->failure, first);
  }
}

/// The fault of the lowest thread that has one. All threads call it.
ST_DEVICE Fault first_fault(Fault mine, StepScratch& scratch) {
  if (!any_in_block(static_cast<bool>(mine))) return {};
  const u32 lanes = ptx::ballot(static_cast<bool>(mine));
  if (lane_index() == (lanes == 0 ? 0 : ptx::lowest_bit(lanes))) {
    scratch.faults[ptx::thread_index() / kWarpThreads] = mine.bits;
  }
  ptx::sync_block();
  Fault first;
  ST_NO_UNROLL
  for (int warp = 0; !first; ++warp) first.bits = scratch.faults[warp];
  return first;
}

class Step {
 public:
  ST_DEVICE Step(const GroupShape& shape, const StepOrders& orders)
      : shape_(shape), orders_(orders), control_(*shape.control), number_(read_step(shape)) {}

  /// The steps that this rank has finished.
  ST_DEVICE u64 number() const { return number_; }
  ST_DEVICE u64 call_start() const { return number_ - orders_.position; }
  ST_DEVICE Fault failure() const { return {ptx::load_signal(&control_.failure)}; }

  ST_DEVICE Fault fault(Trouble trouble, int rank, i64 value = 0) const {
    return Fault::of(trouble, orders_.in_combine, rank, value);
  }

  /// What is wrong with a stamp that an exchange should have brought from the step before.
  ST_DEVICE Fault fault_of_crossing(const Stamp& stamp, int sender) const {
    if (stamp.fault.is_fatal()) return stamp.fault;
    return stamp.step == number_ ? stamp.fault : fault(Trouble::kTimeout, sender);
  }

  /// All threads call it. False means that the group has failed, and `finish` must not follow.
  ST_DEVICE bool begin() const {
    const int peer = ptx::thread_index();
    Fault found;
    if (peer == shape_.rank) {
      found = own_fault();
    } else if (peer < shape_.ranks && orders_.wait != Wait::kNothing && orders_.missing < 0) {
      found = wait_for(peer);
    }
    if (found) declare_failure(shape_, found);
    return !any_in_block(static_cast<bool>(found));
  }

  /// All threads call it. It is true in one thread of the grid, which then sees all blocks' work.
  ST_DEVICE bool finish() const {
    ptx::sync_block();
    ptx::admit_next_kernel();
    if (ptx::thread_index() >= kWarpThreads) return false;
    Control* peer = control_of(lane_index());
    // Read again, which frees two registers for the kernel's main loop.
    const u64 finished = ptx::load_signal(&control_.step) + 1;
    u32 earlier_blocks = 0;
    if (lane_index() == 0) {
      earlier_blocks = ptx::count_release(&control_.finished_blocks);
    }
    if (device::uniform(earlier_blocks) + 1 != static_cast<u32>(ptx::block_count())) return false;
    ptx::sync_warp();
    ptx::fence_system();
    const u64 progress = 2 * finished + (orders_.before_exchange ? 1 : 0);
    ST_NO_UNROLL
    for (int rank = lane_index(); rank < shape_.ranks; peer = control_of(rank += kWarpThreads)) {
      if (peer != nullptr) ptx::store_signal(&peer->progress[shape_.rank], progress);
    }
    if (lane_index() != 0) return false;
    control_.finished_blocks = 0;
    control_.step = finished;
    if (orders_.closes_call) {
      (orders_.in_combine ? control_.combine_end : control_.dispatch_end) = finished;
      control_.lock = 0;
    }
    return true;
  }

  /// For the thread that `finish` chose.
  ST_DEVICE u32 take_tally(int tally) const {
    const u32 count = control_.tallies[tally];
    control_.tallies[tally] = 0;
    return count;
  }

 private:
  static ST_DEVICE u64 read_step(const GroupShape& shape) {
    ptx::wait_for_previous_kernel();
    return shape.control->step;
  }

  ST_DEVICE Control* control_of(int rank) const {
    return rank < shape_.ranks ? shape_.peers[rank].control : nullptr;
  }

  ST_DEVICE Fault own_fault() const {
    const Fault earlier = failure();
    const u32 owner =
        orders_.opens_call ? ptx::compare_and_swap(&control_.lock, 0, orders_.call) : 0;
    if (earlier) return earlier;
    if (orders_.missing >= 0) return fault(Trouble::kTimeout, orders_.missing);
    return owner == 0 || owner == orders_.call ? Fault{} : fault(Trouble::kOverlap, shape_.rank);
  }

  ST_DEVICE Fault wait_for(int peer) const {
    const bool is_mapped = control_of(peer) != nullptr;
    const u64 wanted = orders_.wait == Wait::kLag            ? number_ - orders_.lag
                       : orders_.wait == Wait::kLastDispatch ? control_.dispatch_end
                                                             : control_.combine_end;
    u64 progress = ptx::load_acquire(&control_.progress[peer]);
    if (progress / 2 >= wanted || !(is_mapped || orders_.waits_for_all)) return {};
    const u64 start = ptx::nanoseconds();
    ST_NO_UNROLL
    for (u32 polls = 1;; ++polls) {
      progress = ptx::load_acquire(&control_.progress[peer]);
      if (progress / 2 >= wanted) return {};
      if (polls % 64 != 0) continue;
      if (const Fault known = failure()) return known;
      // A forwarder whose exchange is given up knows better who is missing, and says so.
      const u64 grace = !is_mapped || progress % 2 != 0 ? shape_.grace_nanoseconds : 0;
      if (ptx::nanoseconds() > start + shape_.timeout_nanoseconds + grace) {
        return fault(Trouble::kTimeout, furthest_behind(peer, wanted));
      }
    }
  }

  /// A late peer may only be waiting for a later one.
  ST_DEVICE int furthest_behind(int late, u64 wanted) const {
    ST_NO_UNROLL
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      const u64 steps = ptx::load_signal(&control_.progress[rank]) / 2;
      if (control_of(rank) != nullptr && steps < wanted) {
        late = rank;
        wanted = steps;
      }
    }
    return late;
  }

  const GroupShape& shape_;
  const StepOrders& orders_;
  Control& control_;
  const u64 number_;
};

}  // namespace sparsetile::moe
