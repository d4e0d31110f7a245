#pragma once

// What a receiving block works out from every source's manifest: whether the call is sound, and
// where each source's rows for each local expert begin.

#include "device/view.cuh"
#include "moe/kernels/step.cuh"

namespace sparsetile::moe {

class ShelfPlan {
 public:
  /// Comes before the step's wait, whose barrier publishes what it loads.
  ST_DEVICE ShelfPlan(const ReceiveParams& params)
      : params_(params),
        shape_(params.shape),
        scratch_(*reinterpret_cast<ReceiveScratch*>(ptx::shared_memory())),
        counts_(reinterpret_cast<u32*>(&scratch_ + 1)),
        first_place_(shape_.peers[shape_.rank].first_place) {
    const int source = ptx::thread_index();
    if (source < shape_.ranks) scratch_.lanes[source] = shape_.peers[source].lane;
  }

  ST_DEVICE const u8* lane(int source) const { return scratch_.lanes[source]; }
  /// In this round.
  ST_DEVICE int tokens(int source) const { return scratch_.tokens[source]; }

  /// A local expert's row for an entry, or -1 if there is no room.
  ST_DEVICE int row_of(int source, const Entry& entry) const {
    const int expert = entry.seat.expert();
    if (expert >= shape_.local_experts) return -1;
    const u32 row = count(shape_.ranks, expert) + count(source, expert) + entry.order;
    return row < shape_.capacity ? static_cast<int>(row) : -1;
  }

  /// All threads call it. Only the block that `reports` looks for overflows, and writes the bounds
  /// and the header of the routes.
  ST_DEVICE Fault make(const Step& step, bool reports) const {
    Fault fault;
    if (reports && params_.checks_overflow) fault = find_overflow(step);
    const int source = ptx::thread_index();
    const Manifest manifest =
        source < shape_.ranks ? *reinterpret_cast<const Manifest*>(lane(source)) : Manifest{};
    for (int i = ptx::thread_index(); i < shape_.ranks * shape_.local_experts; i += kStepThreads) {
      counts_[i] = source_counts(i / shape_.local_experts)[first_place_ + i % shape_.local_experts];
    }
    if (source < shape_.ranks) {
      const auto tokens =
          static_cast<int>(device::clamp<i64>(manifest.tokens, 0, shape_.max_tokens));
      scratch_.tokens[source] = shape_.tokens_in(params_.round, tokens);
      if (const Fault own = fault_of(manifest, source, step)) fault = own;
      if (fault.is_fatal()) declare_failure(shape_, fault);
    }
    fault = first_fault(fault, scratch_.step);
    if (fault) {
      if (reports) report_fault(fault);
      return fault;
    }
    shelve(reports);
    if (reports && source == shape_.rank) {
      params_.routes[RouteLayout::kSignature] = static_cast<i32>(shape_.signature);
      params_.routes[RouteLayout::kDispatch] = static_cast<i32>(step.call_start());
      params_.routes[RouteLayout::kFailed] = 0;
      params_.routes[RouteLayout::kTokens] = static_cast<i32>(manifest.tokens);
      shape_.control->owes_combine = 0;
    }
    return {};
  }

  /// Leaves every expert empty.
  ST_DEVICE void report_fault(Fault fault) const {
    if (params_.refused) return;
    for (int expert = ptx::thread_index(); expert < shape_.local_experts; expert += kStepThreads) {
      store_bounds(expert, static_cast<u32>(expert * params_.shelves.rows_per_expert), 0);
    }
    if (ptx::thread_index() != 0) return;
    params_.routes[RouteLayout::kSignature] = static_cast<i32>(shape_.signature);
    params_.routes[RouteLayout::kFailed] = 1;
    shape_.control->owes_combine = 1;
    if (!fault.is_fatal()) keep_first(&shape_.status->passing, fault);
  }

 private:
  /// `[ranks + 1, local experts]`: the rows of earlier sources, and last each expert's start.
  ST_DEVICE u32& count(int source, int expert) const {
    return counts_[source * shape_.local_experts + expert];
  }

  ST_DEVICE const u32* source_counts(int source) const {
    return reinterpret_cast<const u32*>(lane(source) + sizeof(Manifest));
  }

  ST_DEVICE Fault fault_of(const Manifest& manifest, int source, const Step& step) const {
    if (manifest.step != step.call_start() + 1) return step.fault(Trouble::kOutOfOrder, source);
    if (manifest.refusal || manifest.cargo == static_cast<i64>(params_.cargo))
      return manifest.refusal;
    return step.fault(Trouble::kOtherCargo, source, manifest.cargo);
  }

  ST_DEVICE void store_bounds(int expert, u32 start, u32 rows) const {
    if (params_.starts.data == nullptr) return;
    *device::address_of<u32>(params_.starts, expert) = start;
    *device::address_of<u32>(params_.ends, expert) = start + rows;
  }

  ST_DEVICE void shelve(bool reports) const {
    u32 shelved = 0;
    u32 last_end = 0;
    ST_NO_UNROLL
    for (int first = 0; first < shape_.local_experts; first += kStepThreads) {
      const int expert = first + ptx::thread_index();
      const bool exists = expert < shape_.local_experts;
      u32 rows = 0;
      for (int source = 0; exists && source < shape_.ranks; ++source) {
        const u32 own = count(source, expert);
        count(source, expert) = rows;
        rows += own;
      }
      const device::BlockSum spans =
          device::block_sum(exists ? params_.shelves.span(rows) : 0, scratch_.step.sums);
      if (exists) {
        count(shape_.ranks, expert) = shelved + spans.before;
        if (reports) store_bounds(expert, shelved + spans.before, rows);
        if (rows > 0) last_end = shelved + spans.before + rows;
      }
      shelved += spans.total;
    }
    if (reports) report_last_end(last_end);
    ptx::sync_block();
  }

  ST_DEVICE void report_last_end(u32 own) const {
    own = warp_max(own);
    if (lane_index() == 0) scratch_.step.sums[ptx::thread_index() / kWarpThreads] = own;
    ptx::sync_block();
    if (ptx::thread_index() >= kWarpThreads) return;
    const u32 end = warp_max(scratch_.step.sums[lane_index() % kStepWarps]);
    if (lane_index() == 0) params_.routes[RouteLayout::kRows] = static_cast<i32>(end);
  }

  /// Thread `r` finds rank `r`'s. Every rank checks all, so that all report the same.
  ST_DEVICE Fault find_overflow(const Step& step) const {
    constexpr int kBatch = 8;
    const int thread = ptx::thread_index();
    const int all = shape_.ranks * shape_.experts;
    for (int place = thread; place < shape_.experts; place += kStepThreads) counts_[place] = 0;
    ptx::sync_block();
    ST_NO_UNROLL
    for (int first = thread; first < all; first += kBatch * kStepThreads) {
      u32 rows[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const u32 at = first + i * kStepThreads;
        rows[i] = at < all ? source_counts(at / shape_.experts)[at % shape_.experts] : 0;
      }
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const u32 at = first + i * kStepThreads;
        if (rows[i] != 0) ptx::atomic_add(&counts_[at % shape_.experts], rows[i]);
      }
    }
    ptx::sync_block();
    u32 need = 0;
    if (thread < shape_.ranks) {
      const Peer& peer = shape_.peers[thread];
      u32 start = 0;
      for (int place = peer.first_place; place < peer.first_place + peer.experts; ++place) {
        const u32 own = params_.shelves.need(start, counts_[place]);
        need = own > need ? own : need;
        start += params_.shelves.span(counts_[place]);
      }
    }
    ptx::sync_block();
    return need > params_.shelves.limit() ? step.fault(Trouble::kOverflow, thread, need) : Fault{};
  }

  const ReceiveParams& params_;
  const GroupShape& shape_;
  ReceiveScratch& scratch_;
  u32* const counts_;
  const int first_place_;
};

}  // namespace sparsetile::moe
