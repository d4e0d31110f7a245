#pragma once

// Sparse MLA with 64 rows at a time: 64 heads of one query, or a few neighbouring queries with few
// heads over the union of their picks. block.cuh has the roles and the barrier protocol.
//
//   scores[64 rows, 64 keys] = q[64, D] * keys^T       scorers; chunks 0 and 1 of q in registers
//   out[64, 384..512)       += weights * values        scorers; weights in registers
//   out[64, 0..384)         += weights * values        summers; weights in shared memory
//
// The summers keep the tensor cores busy during the softmax of the tile after theirs. They take the
// weights at once, and then wait at kStartBarrier until that tile's scores are all queued.

#include "device/ptx/wgmma.cuh"
#include "mla/kernels/epilogue.cuh"

namespace sparsetile::mla {

using WideBlock = Block<wide_storage()>;

/// Not an mbarrier, from which a warp takes some hundred cycles to wake.
inline constexpr int kStartBarrier = 3;

template <class Shape>
class WideScorer {
 public:
  ST_DEVICE explicit WideScorer(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void run() {
    u32 step = 0;
    u32 flags = Block::await_step(step);
    while (true) {
      boundary(step, flags);
      if (!(flags & Step::kStart)) return;
      flags = Block::await_step(++step);
      await_first_chunk(step);
      while (flags & Step::kKeys) flags = tile(step++, flags);
    }
  }

 private:
  using Block = WideBlock;
  using Major = ptx::Major;
  static constexpr Half kType = Shape::kType;
  static constexpr bool kHasValues = columns_in_chunk(Shape::kValueDim, 2) > 0;
  static constexpr int kChunkSteps = kChunkColumns / kStepDepth;
  static constexpr int steps_in(int chunk) {
    return columns_in_chunk(Shape::kHeadDim, chunk) / kStepDepth;
  }

  /// Even a barrier that is open takes over 100 cycles to pass, so the next step's are passed under
  /// this one's products.
  ST_DEVICE static void await_first_chunk(u32 step) {
    if constexpr (!Shape::kWidens) Block::ring<0>().wait(step);
  }

  /// Gives the next step's flags.
  ST_DEVICE u32 tile(u32 step, u32 flags) {
    float scores[kTileKeys / 2];
    for_chunks([&]<int kChunk>() { score_chunk<kChunk>(scores, step); });
    start_summers();
    const u32 next_flags = Block::await_step(step + 1);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    to_logits(scores, step, flags);
    Block::queue().release(step);

    float factors[2] = {1, 1};
    rebase(scores, factors);
    u32 weights[kSlabSteps][4];
    ST_UNROLL
    for (int i = 0; i < kTileKeys / 2; ++i) scores[i] = softmax_[i / 2 % 2].weigh(scores[i]);
    ST_UNROLL
    for (int k = 0; k < kSlabSteps; ++k) pack_fragment<kType>(weights[k], scores, k);

    start_sum(weights, step);
    Block::handoff().acquire(step);
    ST_UNROLL
    for (int k = 0; k < kSlabSteps; ++k) {
      ptx::store_matrices(fragment_address(Block::address(Block::kWeights), k), weights[k]);
    }
    store_factors(factors);
    Block::handoff().publish(step);
    summers_wait_ = true;
    await_first_chunk(step + 1);
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    Block::ring<2>().release(step);
    return next_flags;
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    start_summers();
    float factors[2] = {};
    if (flags & (Step::kFinish | Step::kSuspend)) end_rows(factors, Block::entry(step));
    if (flags & Step::kSuspend) {
      suspend_columns<Shape>(params_, Block::entry(step).finished.partial, out_, 2 * kChunkColumns,
                             fragment_row(0));
    }
    Block::queue().release(step);

    Block::ring<0>().wait(step);
    Block::ring<1>().wait(step);
    Block::ring<2>().wait(step);
    take_queries(step);
    if (kHasValues && (flags & Step::kFinish)) {
      scale_rows(out_, factors);
      store_accumulator<kType>(Block::address(Block::buffer<2>(step)), out_);
    }
    ptx::fence_async_proxy();
    ptx::sync_threads(kScorerBarrier, kGroupThreads);
    Block::handoff().acquire(step);
    store_factors(factors);
    Block::handoff().publish(step);

    clear(out_);
    softmax_[0] = softmax_[1] = {};
  }

  ST_DEVICE void take_queries(u32 step) {
    // Each warp moves its own rows, so it may overwrite them with its results at once.
    ST_UNROLL
    for (int k = 0; k < steps_in(2); ++k) {
      u32 fragment[4];
      ptx::load_matrices(fragment, fragment_address(Block::address(Block::buffer<2>(step)), k));
      ptx::store_matrices(fragment_address(Block::address(Block::kQueries), k), fragment);
    }
    ST_UNROLL
    for (int k = 0; k < steps_in(0) + steps_in(1); ++k) {
      const u32 buffer = k < kChunkSteps ? Block::buffer<0>(step) : Block::buffer<1>(step);
      ptx::load_matrices(q_[k], fragment_address(Block::address(buffer), k % kChunkSteps));
    }
    ptx::sync_warp();
  }

  template <int kChunk>
  ST_DEVICE void score_chunk(float (&scores)[kTileKeys / 2], u32 step) {
    const Operand<> keys = Block::operand<kChunk>(step);
    const Operand<> queries(Block::address(Block::kQueries));
    // FP8 keys are often late, and neither the summers nor the last chunk's gatherer need wait too.
    if constexpr (Shape::kWidens && kChunk == 2) start_summers();
    if constexpr (Shape::kWidens || kChunk > 0) Block::ring<kChunk>().wait(step);
    ptx::wgmma_fence();
    ST_UNROLL
    for (int k = 0; k < steps_in(kChunk); ++k) {
      if constexpr (kChunk < 2) {
        ptx::wgmma<kType, Major::kK>(scores, q_[kChunk * kChunkSteps + k], keys.columns(k),
                                     kChunk + k > 0);
      } else {
        ptx::wgmma<kType, Major::kK, Major::kK>(scores, queries.columns(k), keys.columns(k), true);
      }
    }
    ptx::wgmma_commit();
  }

  ST_DEVICE void start_summers() {
    if (summers_wait_) ptx::arrive_at(kStartBarrier, 2 * kGroupThreads);
    summers_wait_ = false;
  }

  ST_DEVICE void to_logits(float (&scores)[kTileKeys / 2], u32 step, u32 flags) const {
    ST_UNROLL
    for (int i = 0; i < kTileKeys / 2; ++i) scores[i] *= params_.scale;
    if (!(flags & Step::kMasked)) return;
    u32 masks[2][2];
    ST_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 query = params_.tiling.by_tile_heads.divide(fragment_row(i / 2)) % kMaxTileQueries;
      masks[i / 2][i % 2] = Block::entry(step).masks[query][i % 2] >> fragment_column();
    }
    ST_UNROLL
    for (int i = 0; i < kTileKeys / 2; ++i) {
      const int bit = i / 4 * 8 + i % 2;
      if (!(masks[i / 2 % 2][bit / 32] & (1U << bit % 32))) scores[i] = -infinity();
    }
  }

  ST_DEVICE void rebase(const float (&logits)[kTileKeys / 2], float (&factors)[2]) {
    ST_UNROLL
    for (int i = 0; i < kTileKeys / 2; ++i) softmax_[i / 2 % 2].observe(logits[i]);
    if (ptx::ballot(softmax_[0].outgrown() || softmax_[1].outgrown()) == 0) return;
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      factors[half] = softmax_[half].rebase(max_over_lanes<1, 4>(softmax_[half].peak));
    }
    if constexpr (kHasValues) scale_rows(out_, factors);
  }

  ST_DEVICE void start_sum(const u32 (&weights)[kSlabSteps][4], u32 step) {
    if constexpr (kHasValues) {
      const Operand<> values = Block::operand<2>(step);
      ptx::pin(out_);
      ptx::wgmma_fence();
      ST_UNROLL
      for (int k = 0; k < kSlabSteps; ++k) {
        ptx::wgmma<kType, Major::kMN>(out_, weights[k], values.rows(k), true);
      }
      ptx::wgmma_commit();
    }
  }

  ST_DEVICE static void store_factors(const float (&factors)[2]) {
    if (fragment_column() != 0) return;
    Block::control().factors[fragment_row(0)] = factors[0];
    Block::control().factors[fragment_row(1)] = factors[1];
  }

  ST_DEVICE void end_rows(float (&factors)[2], const Step& step) {
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      factors[half] = end_spread_row(params_, step, fragment_row(half), softmax_[half]);
    }
  }

  const AttentionParams& params_;
  u32 q_[2 * kChunkSteps][4];
  float out_[64] = {};
  SoftmaxRow softmax_[2];
  bool summers_wait_ = false;
};

template <class Shape>
class WideSummer {
 public:
  ST_DEVICE explicit WideSummer(const AttentionParams& params) : params_(params) {}

  ST_DEVICE void tile(u32 step, u32 flags) {
    if constexpr (Shape::kWidens) widen_ahead(step, flags);
    Block::queue().release(step);
    Block::handoff().wait(step);
    ptx::fence_async_proxy();  // for the scorers, who have no time for it
    rescale();
    ptx::sync_threads(kStartBarrier, 2 * kGroupThreads);
    ptx::wgmma_fence();
    start_sum<0>(step);
    start_sum<1>(step);
    ptx::wgmma_wait<1>();
    Block::ring<0>().release(step);
    ptx::wgmma_wait<0>();
    ptx::pin(out_[0]);
    ptx::pin(out_[1]);
    Block::handoff().release(step);
    Block::ring<1>().release(step);
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    if (Shape::kWidens && received_ == step) SummerWidener<Shape, Block>::receive(received_++, 0);
    if (flags & Step::kSuspend) {
      suspend_columns<Shape>(params_, Block::entry(step).finished.partial, out_[0], 0,
                             fragment_row(0));
      suspend_columns<Shape>(params_, Block::entry(step).finished.partial, out_[1], kChunkColumns,
                             fragment_row(0));
    }
    Block::handoff().wait(step);
    if (flags & Step::kFinish) rescale();
    Block::handoff().release(step);
    if (flags & Step::kFinish) {
      store_accumulator<kType>(Block::address(Block::buffer<0>(step)), out_[0]);
      store_accumulator<kType>(Block::address(Block::buffer<1>(step)), out_[1]);
    }
    close_boundary<Shape, Block>(params_, step, flags);
    clear(out_[0]);
    clear(out_[1]);
  }

 private:
  using Block = WideBlock;
  using Major = ptx::Major;
  static constexpr Half kType = Shape::kType;

  /// A tile is summed only once the next tile is being scored, so that one is widened first.
  ST_DEVICE void widen_ahead(u32 step, u32 flags) {
    ST_NO_UNROLL
    for (; received_ != step + 2; ++received_) {
      if (received_ != step) flags = Block::await_step(received_);
      SummerWidener<Shape, Block>::receive(received_, flags);
    }
  }

  ST_DEVICE void rescale() {
    const float* all = Block::control().factors;
    const float factors[2] = {all[fragment_row(0)], all[fragment_row(1)]};
    if (ptx::ballot(factors[0] != 1 || factors[1] != 1) != 0) {
      scale_rows(out_[0], factors);
      scale_rows(out_[1], factors);
    }
    ptx::pin(out_[0]);
    ptx::pin(out_[1]);
  }

  /// Columns past the value's end sum whatever the buffer holds, and are never stored.
  template <int kChunk>
  ST_DEVICE void start_sum(u32 step) {
    if constexpr (columns_in_chunk(Shape::kValueDim, kChunk) > 0) {
      const Operand<> weights(Block::address(Block::kWeights));
      const Operand<> values = Block::operand<kChunk>(step);
      ST_UNROLL
      for (int k = 0; k < kSlabSteps; ++k) {
        ptx::wgmma<kType, Major::kK, Major::kMN>(out_[kChunk], weights.columns(k), values.rows(k),
                                                 true);
      }
    }
    ptx::wgmma_commit();
  }

  const AttentionParams& params_;
  float out_[2][kChunkColumns / 2] = {};
  u32 received_ = 0;
};

template <class Shape>
ST_DEVICE void attend_wide(const AttentionParams& params) {
  WideBlock::init(Shape::kWidens);
  const int warpgroup = warp_index() / kGroupWarps;
  if (warpgroup == 0) {
    ptx::shrink_registers<56>();
    produce<Shape, WideBlock>(params);
  } else if (warpgroup == 1) {
    ptx::grow_registers<224>();
    WideScorer<Shape>(params).run();
  } else {
    ptx::grow_registers<224>();
    consume<WideBlock>(WideSummer<Shape>(params));
  }
}

}  // namespace sparsetile::mla
