#pragma once

// Attention of 128 queries of one head at a time. block.cuh has the roles and the barrier protocol.
// In its turn at step n, a consumer queues two products:
//
//   scores[64, keys] = q[64, D] * k(n)^T
//   out[64, Dv]     += weights(n - 1) * v(n - 1)
//
// It then takes the softmax of step n while the second, and the other consumer's two, keep the
// tensor cores busy. Where step n starts an item, the second product ends the item before it, so
// nothing drains between items.

#include "attention/kernels/epilogue.cuh"
#include "attention/kernels/loaders.cuh"
#include "attention/kernels/logits.cuh"
#include "attention/kernels/planner.cuh"
#include "device/ptx/wgmma.cuh"
#include "mask/kernels/range.h"

namespace sparsetile::attn {

template <class Block>
class Consumer {
 public:
  ST_DEVICE Consumer(const AttentionParams& params, int index) : params_(params), index_(index) {}

  ST_DEVICE void run() {
    u32 flags = Block::await_step(0);
    if (flags & Step::kStop) return;
    open(flags);
    u32 step = 1;
    for (flags = Block::await_step(step); !(flags & Step::kStop); ++step)
      flags = advance(step, flags);
    close(step - 1);
  }

 private:
  using Major = ptx::Major;
  using Scores = float[Block::kKeys / 2];
  static constexpr Half kType = Block::kType;
  static constexpr int kDepthSteps = Block::kDepth / kStepDepth;
  static constexpr int kKeySteps = Block::kKeys / kStepDepth;
  static constexpr int kQueryPitch = kTileQueries * kSlabRowBytes;
  static constexpr int kKeyPitch = Block::kKeys * kSlabRowBytes;

  /// The first step, which has no sum to queue.
  ST_DEVICE void open(u32 flags) {
    Scores scores;
    take_queries();
    const Slots visible = visible_in(0, flags);
    Block::keys().wait(0);
    await_turn(0);
    start_scores(scores, 0);
    pass_turn();
    ptx::wgmma_wait<0>();
    float factors[2];
    weigh(scores, 0, flags, visible, factors);
    keep_weights(scores);
  }

  /// Gives the next step's flags.
  ST_DEVICE u32 advance(u32 step, u32 flags) {
    Scores scores;
    if (flags & Step::kFirst) take_queries();
    const Slots visible = visible_in(step, flags);
    Block::keys().wait(step);
    Block::values().wait(step - 1);
    await_turn(step);
    start_scores(scores, step);
    start_sum(step - 1);
    pass_turn();

    float normalisers[2];
    if (flags & Step::kFirst) finish(step - 1, normalisers);
    ptx::wgmma_wait<1>();
    float factors[2];
    const bool rebased = weigh(scores, step, flags, visible, factors);
    const u32 next_flags = Block::await_step(step + 1);
    end_sum(step - 1);
    keep_weights(scores);
    if (flags & Step::kFirst) {
      store(step - 1, normalisers);
    } else if (rebased) {
      scale_rows(out_, factors);
    }
    has_sum_ = !(flags & Step::kFirst);
    Block::queue().release(step - 1);
    return next_flags;
  }

  ST_DEVICE void close(u32 step) {
    Block::values().wait(step);
    start_sum(step);
    float normalisers[2];
    finish(step, normalisers);
    end_sum(step);
    store(step, normalisers);
  }

  ST_DEVICE void await_turn(u32 step) const {
    ptx::mbarrier_wait(Block::turn(index_), (step ^ index_ ^ 1) & 1);
  }

  ST_DEVICE void pass_turn() const {
    if (lane_index() == 0) ptx::mbarrier_arrive(Block::turn(index_ ^ 1));
  }

  ST_DEVICE u32 query_slabs() const {
    return Block::address(Block::kQueries) + index_ * kSlabBytes;
  }

  ST_DEVICE void take_queries() {
    if (!Block::kQueriesInRegisters && items_ > 0) Block::queries().release(items_ - 1);
    Block::queries().wait(items_);
    if constexpr (Block::kQueriesInRegisters) {
      ST_UNROLL
      for (int k = 0; k < kDepthSteps; ++k) {
        const u32 slab = query_slabs() + k / kSlabSteps * kQueryPitch;
        ptx::load_matrices(q_[k], fragment_address(slab, k % kSlabSteps));
      }
      Block::queries().release(items_);
    }
    ++items_;
  }

  ST_DEVICE Slots visible_in(u32 step, u32 flags) const {
    return flags & Step::kMasked ? visible_slots<Block>(params_, Block::entry(step)) : Slots{};
  }

  ST_DEVICE void start_scores(Scores& scores, u32 step) const {
    const Operand<kKeyPitch> keys(uniform(Block::address(Block::key_buffer(step))));
    const Operand<kQueryPitch> queries(Block::kQueriesInRegisters ? 0 : uniform(query_slabs()));
    ptx::wgmma_fence();
    ST_UNROLL
    for (int k = 0; k < kDepthSteps; ++k) {
      if constexpr (Block::kQueriesInRegisters) {
        ptx::wgmma<kType, Major::kK>(scores, q_[k], keys.columns(k), k > 0);
      } else {
        ptx::wgmma<kType, Major::kK, Major::kK>(scores, queries.columns(k), keys.columns(k), k > 0);
      }
    }
    ptx::wgmma_commit();
  }

  ST_DEVICE void start_sum(u32 step) {
    const Operand<kKeyPitch> values(uniform(Block::address(Block::value_buffer(step))));
    ptx::pin(out_);
    ptx::wgmma_fence();
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      ptx::wgmma<kType, Major::kMN>(out_, weights_[k], values.rows(k), has_sum_ || k > 0);
    }
    ptx::wgmma_commit();
  }

  ST_DEVICE void end_sum(u32 step) {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    Block::values().release(step);
  }

  /// Turns finished scores into weights. Tells whether earlier sums need the `factors`.
  ST_DEVICE bool weigh(Scores& scores, u32 step, u32 flags, const Slots& visible,
                       float (&factors)[2]) {
    ptx::pin(scores);
    Block::keys().release(step);
    transform_scores<Block>(scores, params_, Block::entry(step));
    if (flags & Step::kMasked) hide(scores, visible);

    const float scale = late_scale<Block>(params_);
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    ST_UNROLL
    for (int i = 4; i < Block::kKeys / 2; ++i) peaks[i % 4] = ptx::max(peaks[i % 4], scores[i]);
    softmax_[0].observe(ptx::max(peaks[0], peaks[1]) * scale);
    softmax_[1].observe(ptx::max(peaks[2], peaks[3]) * scale);
    const bool rebased = ptx::ballot(softmax_[0].outgrown() || softmax_[1].outgrown()) != 0;
    if (rebased) {
      ST_UNROLL
      for (int half = 0; half < 2; ++half) {
        factors[half] = softmax_[half].rebase(max_over_lanes<1, 4>(softmax_[half].peak));
      }
    }
    ST_UNROLL
    for (int i = 0; i < Block::kKeys / 2; ++i) {
      scores[i] = softmax_[i / 2 % 2].weigh(scores[i] * scale);
    }
    ptx::pin(scores);
    return rebased;
  }

  ST_DEVICE void keep_weights(const Scores& weights) {
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) pack_fragment<kType>(weights_[k], weights, k);
  }

  ST_DEVICE void finish(u32 last, float (&normalisers)[2]) {
    finish_rows(params_, Block::entry(last).item, softmax_, normalisers);
    softmax_[0] = softmax_[1] = {};
  }

  ST_DEVICE void store(u32 last, const float (&normalisers)[2]) {
    scale_rows(out_, normalisers);
    store_results<Block>(params_, Block::entry(last).item, out_);
  }

  const AttentionParams& params_;
  int index_;
  u32 items_ = 0;
  bool has_sum_ = false;  // whether out_ belongs to the item of weights_
  u32 q_[Block::kQueriesInRegisters ? kDepthSteps : 1][4];
  u32 weights_[kKeySteps][4];
  float out_[Block::kWidth / 2] = {};
  SoftmaxRow softmax_[2];
};

template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void attend(const AttentionParams& params) {
  // The three warpgroups start with 168 registers a thread.
  constexpr int kLoaderRegisters = mask::most(QueryLoader::kRegisters, KeyLoader::kRegisters);
  constexpr int kConsumerRegisters = (3 * 168 - kLoaderRegisters) / kConsumers;
  Block::init(QueryLoader::kArrivals, KeyLoader::kArrivals);
  const int warp = warp_index();
  if (warp >= kGroupWarps) {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<Block>(params, warp / kGroupWarps - 1).run();
    return;
  }
  ptx::shrink_registers<kLoaderRegisters>();
  if (warp == 0) Planner<Block>(params).run();
  if (warp == 1) load_queries<Block, QueryLoader>(params);
  if (warp == 2) load_keys<Block, KeyLoader>(params);
  if (warp == 3) load_values<Block, KeyLoader>(params);
}

}  // namespace sparsetile::attn
