#pragma once

// Sparse MLA for one query with up to 32 heads. wgmma has 64 rows but as few as 8 columns, so the
// products are transposed, and the heads are the columns. block.cuh has the roles and the barrier
// protocol.
//
//   scores[64 keys, heads]  = keys[64, D] * q^T          scorers
//   out[Dv, heads]         += values^T * weights         summers, a slab of columns at a time

#include "device/ptx/wgmma.cuh"
#include "mla/kernels/epilogue.cuh"

namespace sparsetile::mla {

template <int kHeads>
using NarrowBlock = Block<narrow_storage(kHeads)>;

template <class Shape, int kHeads>
class NarrowScorer {
 public:
  ST_DEVICE explicit NarrowScorer(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void tile(u32 step, u32 flags) {
    const bool present[2] = {is_present(step, flags, 0), is_present(step, flags, 1)};
    Block::queue().release(step);

    float scores[kCount];
    score_chunk<0>(scores, step);
    score_chunk<1>(scores, step);
    score_chunk<2>(scores, step);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = present[i / 2 % 2] ? scores[i] * params_.scale : -infinity();
      softmax_[column_slot(i)].observe(scores[i]);
    }
    float factors[kSlots];
    rebase(factors);
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] = softmax_[column_slot(i)].weigh(scores[i]);

    Block::handoff().acquire(step);
    store_accumulator_transposed<Shape::kType>(Block::address(Block::kWeights), scores);
    if (fragment_row(0) == 0) {
      ST_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        Block::control().factors[slot_column(slot)] = factors[slot];
      }
    }
    ptx::fence_async_proxy();
    Block::handoff().publish(step);
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    sync();  // no warp still reads the old queries or the scratch
    pool_peaks();
    pool_sums();
    take_queries<0>(step);
    take_queries<1>(step);
    take_queries<2>(step);
    ptx::fence_async_proxy();
    sync();

    Block::handoff().acquire(step);
    const int head = thread_in_group();
    if ((flags & (Step::kFinish | Step::kSuspend)) && head < kHeads) {
      SoftmaxRow row = {scratch().references[head], pooled_peak(head), 0};
      ST_UNROLL
      for (int warp = 0; warp < kGroupWarps; ++warp) row.sum += scratch().sums[warp][head];
      Block::control().factors[head] = end_row(params_, Block::entry(step), head, row, true);
    }
    Block::handoff().publish(step);
    Block::queue().release(step);
    ST_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) softmax_[slot] = {};
  }

 private:
  using Block = NarrowBlock<kHeads>;
  static constexpr int kCount = kHeads / 2;
  /// The heads that a thread has a share of.
  static constexpr int kSlots = kHeads / 4;
  static constexpr int kQuerySlabBytes = kHeads * kSlabRowBytes;
  static constexpr int kQueryChunkBytes = kChunkSlabs * kQuerySlabBytes;

  ST_DEVICE static NarrowScratch& scratch() {
    return *reinterpret_cast<NarrowScratch*>(Block::at(Block::kScratch));
  }
  ST_DEVICE static void sync() { ptx::sync_threads(kScorerBarrier, kGroupThreads); }

  ST_DEVICE static bool is_present(u32 step, u32 flags, int half) {
    return !(flags & Step::kMasked) || Block::entry(step).rows[fragment_row(half)] >= 0;
  }

  template <int kChunk>
  ST_DEVICE static void take_queries(u32 step) {
    Block::template ring<kChunk>().wait(step);
    ST_UNROLL
    for (int slab = 0; slab < slabs_in_chunk(Shape::kHeadDim, kChunk); ++slab) {
      copy_shared<kQuerySlabBytes, kGroupThreads>(
          Block::at(Block::kQueries + kChunk * kQueryChunkBytes + slab * kQuerySlabBytes),
          Block::at(Block::template buffer<kChunk>(step) + slab * kSlabBytes), thread_in_group());
    }
  }

  template <int kChunk>
  ST_DEVICE static void score_chunk(float (&scores)[kCount], u32 step) {
    const Operand<> keys = Block::template operand<kChunk>(step);
    const Operand<kQuerySlabBytes> queries(
        Block::address(Block::kQueries + kChunk * kQueryChunkBytes));
    Block::template ring<kChunk>().wait(step);
    ptx::wgmma_fence();
    ST_UNROLL
    for (int k = 0; k < columns_in_chunk(Shape::kHeadDim, kChunk) / kStepDepth; ++k) {
      ptx::wgmma<Shape::kType, ptx::Major::kK, ptx::Major::kK>(scores, keys.columns(k),
                                                               queries.columns(k), kChunk + k > 0);
    }
    ptx::wgmma_commit();
  }

  /// A head's keys are spread over all four warps, so they agree through shared memory.
  ST_DEVICE void rebase(float (&factors)[kSlots]) {
    bool outgrown = false;
    ST_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      outgrown |= softmax_[slot].outgrown();
      factors[slot] = 1;
    }
    if (!ptx::sync_threads_any(kScorerBarrier, kGroupThreads, outgrown)) return;
    pool_peaks();
    sync();
    ST_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      factors[slot] = softmax_[slot].rebase(pooled_peak(slot_column(slot)));
    }
  }

  ST_DEVICE void pool_peaks() const {
    ST_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float peak = max_over_lanes<4, kWarpThreads>(softmax_[slot].peak);
      if (lane_index() < 4) scratch().peaks[warp_in_group()][slot_column(slot)] = peak;
    }
  }

  ST_DEVICE void pool_sums() const {
    ST_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float sum = sum_over_lanes<4, kWarpThreads>(softmax_[slot].sum);
      if (lane_index() < 4) scratch().sums[warp_in_group()][slot_column(slot)] = sum;
      if (fragment_row(0) == 0) scratch().references[slot_column(slot)] = softmax_[slot].reference;
    }
  }

  ST_DEVICE static float pooled_peak(int head) {
    const auto& peaks = scratch().peaks;
    return ptx::max(ptx::max(peaks[0][head], peaks[1][head]),
                    ptx::max(peaks[2][head], peaks[3][head]));
  }

  const AttentionParams& params_;
  SoftmaxRow softmax_[kSlots];
};

template <class Shape, int kHeads>
class NarrowSummer {
 public:
  ST_DEVICE explicit NarrowSummer(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void tile(u32 step, u32 flags) {
    if constexpr (Shape::kWidens) SummerWidener<Shape, Block>::receive(step, flags);
    Block::queue().release(step);
    Block::handoff().wait(step);
    rescale();
    // The chunks with fewer stages come first, since their gatherers wait for them.
    ptx::wgmma_fence();
    start_sum<2>(step);
    start_sum<1>(step);
    ptx::wgmma_wait<1>();
    Block::template ring<2>().release(step);
    start_sum<0>(step);
    ptx::wgmma_wait<1>();
    Block::template ring<1>().release(step);
    ptx::wgmma_wait<0>();
    pin();
    Block::template ring<0>().release(step);
    Block::handoff().release(step);
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    if constexpr (Shape::kWidens) SummerWidener<Shape, Block>::receive(step, 0);
    if (flags & Step::kSuspend) suspend(Block::entry(step).finished.partial);
    Block::handoff().wait(step);
    if (flags & Step::kFinish) {
      rescale();
      stage<0>(step);
      stage<1>(step);
      stage<2>(step);
    }
    Block::handoff().release(step);
    close_boundary<Shape, Block>(params_, step, flags);
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) clear(out_[slab]);
  }

 private:
  using Block = NarrowBlock<kHeads>;
  static constexpr int kSlabs = (Shape::kValueDim + kSlabColumns - 1) / kSlabColumns;
  static constexpr int kSlots = kHeads / 4;

  ST_DEVICE void pin() {
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) ptx::pin(out_[slab]);
  }

  ST_DEVICE void rescale() {
    float factors[kSlots];
    bool changes = false;
    ST_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      factors[slot] = Block::control().factors[slot_column(slot)];
      changes |= factors[slot] != 1;
    }
    if (ptx::ballot(changes) != 0) {
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) scale_columns(out_[slab], factors);
    }
    pin();
  }

  /// Columns past the value's end sum whatever the buffer holds, and are never stored.
  template <int kChunk>
  ST_DEVICE void start_sum(u32 step) {
    const Operand<> values = Block::template operand<kChunk>(step);
    const Operand<> weights(Block::address(Block::kWeights));
    ST_UNROLL
    for (int k = 0; k < kSlabSteps; ++k) {
      ST_UNROLL
      for (int slab = 0; slab < slabs_in_chunk(Shape::kValueDim, kChunk); ++slab) {
        ptx::wgmma<Shape::kType, ptx::Major::kMN, ptx::Major::kK>(
            out_[kChunk * kChunkSlabs + slab], values.rows(k, slab), weights.columns(k), true);
      }
    }
    ptx::wgmma_commit();
  }

  ST_DEVICE void suspend(i32 partial) const {
    ST_UNROLL
    for (int i = 0; i < kHeads / 2; ++i) {
      float* sums = partial_sums<Shape>(params_, partial, slot_column(column_slot(i)));
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int column = slab * kSlabColumns + fragment_row(i / 2 % 2);
        const bool whole_slab = (slab + 1) * kSlabColumns <= Shape::kValueDim;
        if (sums != nullptr && (whole_slab || column < Shape::kValueDim))
          sums[partial_column(fragment_row(0)) +
               partial_column(slab * kSlabColumns + i / 2 % 2 * 8)] = out_[slab][i];
      }
    }
  }

  template <int kChunk>
  ST_DEVICE void stage(u32 step) const {
    const u32 target = Block::address(Block::template buffer<kChunk>(step));
    ST_UNROLL
    for (int slab = 0; slab < slabs_in_chunk(Shape::kValueDim, kChunk); ++slab) {
      store_accumulator_transposed<Shape::kType>(target + slab * kSlabBytes,
                                                 out_[kChunk * kChunkSlabs + slab]);
    }
  }

  const AttentionParams& params_;
  float out_[kSlabs][kHeads / 2] = {};
};

template <class Shape, int kHeads>
ST_DEVICE void attend_narrow(const AttentionParams& params) {
  using Block = NarrowBlock<kHeads>;
  Block::init(Shape::kWidens);
  const int warpgroup = warp_index() / kGroupWarps;
  if (warpgroup == 0) {
    produce<Shape, Block>(params);
  } else if (warpgroup == 1) {
    consume<Block>(NarrowScorer<Shape, kHeads>(params));
  } else {
    consume<Block>(NarrowSummer<Shape, kHeads>(params));
  }
}

}  // namespace sparsetile::mla
