#pragma once

// Sums rows that bulk copies bring into shared memory.
//
// A warp has a ring of stages, each for a piece of one source row, and is its own producer: it
// issues copies until the ring is full, and from then on adds the oldest stage to its sums before
// it refills that stage. So the copies run ahead across tokens, a token with few sources wastes no
// stage, and no warp waits for another. A stage has one mbarrier, which its copy completes. After a
// piece's last source the sums go to a buffer of their own, and from there by one bulk store, or
// else straight from the registers to the target.

#include "device/ptx/bulk.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/store.cuh"
#include "moe/kernels/reduce_parts.cuh"

namespace sparsetile::moe {

template <Half kType, bool kBulkStore>
class StagedSummer {
  static constexpr int kVectors = kStagedVectors;
  /// A piece of up to this many skips the others. Vectors past a piece hold stale numbers, whose
  /// sums are never stored.
  static constexpr int kFewVectors = 4;

  /// What a stage holds.
  struct alignas(8) Label {
    float weight;
    /// The piece's size, and kIsLast on its last stage, after which the sums go to the target.
    u32 bytes;
  };
  static constexpr u32 kIsLast = 1;

  struct Storage {
    Words4 stages[kStages][kVectors][kWarpThreads];
    Words4 result[kVectors][kWarpThreads];
    Label labels[kStages];
    u16* targets[kStages];
    u64 landed[kStages];
  };
  static_assert(sizeof(Storage) <= reduce_warp_bytes(ReducePath::kStaged));

 public:
  static constexpr int kColumns = kVectors * kWarpThreads * kVectorColumns;
  static constexpr bool kHasSteps = false;

  ST_DEVICE explicit StagedSummer(u8* shared) : storage_(*reinterpret_cast<Storage*>(shared)) {
    if (device::lane_index() < kStages) ptx::mbarrier_init(barrier(device::lane_index()), 1);
    ptx::fence_async_proxy();
    ptx::sync_warp();
  }

  ST_DEVICE void begin(float start) {
    start_ = start;
    ptx::fence_async_proxy_global();
  }

  template <class List>
  ST_DEVICE void sum(List& sources, const Piece& piece, const Target& target) {
    u16* const result = static_cast<u16*>(target.row) + piece.first;
    // Without the shuffle, the compiler works this out again for every source.
    const u32 bytes = device::uniform(piece.columns * u32{sizeof(u16)});
    int last = 0;
    ST_NO_UNROLL
    do {
      ST_NO_UNROLL
      do {
        const Source source = sources.take();
        last = fetch(static_cast<const u16*>(source.row) + piece.first, source.weight, bytes,
                     load_policy(piece));
      } while (!sources.empty());
    } while (sources.refill());
    storage_.labels[last].bytes = bytes | kIsLast;
    storage_.targets[last] = result;
  }

  ST_DEVICE void end() {
    ST_NO_UNROLL
    while (in_flight_ > 0) add_oldest();
    ptx::wait_for_bulk_stores();
    ptx::fence_async_proxy_global();
  }

 private:
  ST_DEVICE u32 barrier(int stage) const { return ptx::shared_address(&storage_.landed[stage]); }

  /// Evicting the sources first gains 2% on 24 multiprocessors. On the whole card it slows the
  /// loads, and pays only where it keeps results in L2.
  ST_DEVICE static u64 load_policy(const Piece& piece) {
    return !kBulkStore || piece.is_late ? ptx::kEvictFirst : ptx::kEvictNormal;
  }

  /// Gives the stage that it took. Every lane writes a label, which is cheaper than choosing one.
  ST_DEVICE int fetch(const u16* columns, float weight, u32 bytes, u64 policy) {
    if (in_flight_ == kStages) add_oldest();
    const int stage = newest_;
    storage_.labels[stage] = {weight, bytes};
    ptx::bulk_load(ptx::shared_address(storage_.stages[stage]), columns, bytes, barrier(stage),
                   policy);
    newest_ = stage == kStages - 1 ? 0 : stage + 1;
    ++in_flight_;
    return stage;
  }

  /// A piece's first source has code of its own, where clearing the sums costs no instruction.
  template <bool kFirst>
  ST_DEVICE void add_vectors(const Label& label) {
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (i == kFewVectors && label.bytes <= (kFewVectors * kWarpVectorBytes | kIsLast)) break;
      const Words4 columns = storage_.stages[oldest_][i][device::lane_index()];
      if constexpr (kFirst) sums_[i].reset(start_);
      sums_[i].add(label.weight, columns);
    }
  }

  ST_DEVICE void add_oldest() {
    const Label label = storage_.labels[oldest_];
    ptx::mbarrier_wait(barrier(oldest_), parity_);
    if (is_first_ != 0) {
      add_vectors<true>(label);
    } else {
      add_vectors<false>(label);
    }
    is_first_ = label.bytes & kIsLast;
    if (is_first_ != 0) store(storage_.targets[oldest_], label.bytes - kIsLast);
    ptx::sync_warp();
    --in_flight_;
    if (++oldest_ == kStages) {
      oldest_ = 0;
      parity_ ^= 1;
    }
  }

  ST_DEVICE void store(u16* result, u32 bytes) {
    if constexpr (kBulkStore) {
      ptx::wait_for_bulk_reads();
      ST_UNROLL
      for (int i = 0; i < kVectors; ++i)
        storage_.result[i][device::lane_index()] = sums_[i].rounded();
      ptx::fence_async_proxy();
      ptx::bulk_store(result, ptx::shared_address(storage_.result), bytes);
    } else {
      Words4* const target = reinterpret_cast<Words4*>(result) + device::lane_index();
      const int left = static_cast<int>(bytes / sizeof(Words4)) - device::lane_index();
      ST_UNROLL
      for (int i = 0; i < kVectors; ++i)
        ptx::store_if(i * kWarpThreads < left, target + i * kWarpThreads, sums_[i].rounded());
    }
  }

  Storage& storage_;
  VectorSum<kType> sums_[kVectors] = {};
  float start_ = 0;
  /// A bool would take more instructions.
  u32 is_first_ = 1;
  int oldest_ = 0;
  int newest_ = 0;
  int in_flight_ = 0;
  u32 parity_ = 0;
};

}  // namespace sparsetile::moe
