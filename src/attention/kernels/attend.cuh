#pragma once

// Attention of 128 rows at a time, on Hopper. block.cuh has the roles and the barrier protocol.
// At step n, each consumer queues two products:
//
//   scores[64, keys] = q[64, D] * k(n)^T
//   out[64, Dv]     += weights(n - 1) * v(n - 1)
//
// It then takes the softmax of step n while the second, and the other consumer's two, keep the
// tensor cores busy. Where step n starts an item, the second product ends the item before it, so
// nothing drains between items. The second consumer sits out the items that have no row for it.

#include "attention/kernels/epilogue.cuh"
#include "attention/kernels/head_start.cuh"
#include "attention/kernels/logits.cuh"
#include "attention/kernels/producer.cuh"
#include "attention/kernels/weights.cuh"
#include "device/ptx/wgmma.cuh"
#include "mask/kernels/range.h"

namespace sparsetile::attn {

template <class Block>
class Consumer {
 public:
  ST_DEVICE Consumer(const AttentionParams& params, int index) : params_(params), index_(index) {}

  ST_DEVICE void run() {
    const u32 leaves = index_ == 0 ? Step::kStop : Step::kStop | Step::kFew;
    u32 step = 0;
    u32 flags = Block::await_step(step);
    while (!(flags & Step::kStop)) {
      if (flags & leaves) {
        take_queries(flags);
        if constexpr (Block::kConverts) {
          flags = help_with_item<Block>(params_, step);
        } else {
          flags = Block::pass_item(step);
        }
        continue;
      }
      open(step, flags);
      flags = Block::await_step(++step);
      while (true) {
        // Most steps have no flag, and their copy of the code has no branch to skip.
        while (flags == 0) flags = advance_plainly(step);
        if (flags & leaves) break;
        flags = advance(step++, flags);
      }
      close(step - 1);
    }
  }

 private:
  using Major = ptx::Major;
  using Scores = float[Block::kKeys / 2];
  using Weights = u32[Block::kKeys / kStepDepth][4];
  static constexpr Half kType = Block::kType;
  static constexpr int kDepthSteps = Block::kDepth / kStepDepth;
  static constexpr int kKeySteps = Block::kKeys / kStepDepth;
  static constexpr int kQueryPitch = Block::kRows * kSlabRowBytes;
  static constexpr int kKeyPitch = Block::kKeys * kSlabRowBytes;
  /// Trading takes another copy of the step. Kernels with functions or converters have code enough
  /// already, and wider heads would spill.
  static constexpr bool kTrades = !Block::Functions::kHasMask && !Block::Functions::kHasScore &&
                                  !Block::kConverts &&
                                  mask::most(Block::kDepth, Block::kWidth) <= 2 * kSlabColumns;

  /// Where a step leaves its weights.
  enum class Leaves : u8 {
    kMoved,  // in weights_, by way of next_weights_
    kAside,  // in next_weights_
    kBack    // in weights_, while its sum reads next_weights_
  };

  /// A step that has no sum to queue.
  ST_DEVICE void open(u32 step, u32 flags) {
    Scores scores;
    take_queries(flags);
    const Slots visible = visible_in(step, flags);
    Block::keys().wait(step);
    start_scores(scores, step);
    ptx::wgmma_wait<0>();
    to_logits(scores, step, flags, visible);
    weigh(scores, scale_in(step), next_weights_);
    keep_weights();
    has_sum_ = false;
  }

  /// Takes a step without flags, or two that trade the sets of weights and so move none. Few rows
  /// wait for memory, and would only lose the time that the second copy takes to fetch.
  ST_DEVICE u32 advance_plainly(u32& step) {
    if constexpr (kTrades) {
      const u32 flags = advance<Leaves::kAside>(step++, 0);
      if (flags == 0 && !has_few_rows_) return advance<Leaves::kBack>(step++, 0);
      keep_weights();
      return flags;
    } else {
      return advance(step++, 0);
    }
  }

  /// Gives the next step's flags.
  template <Leaves kLeaves = Leaves::kMoved>
  ST_DEVICE u32 advance(u32 step, u32 flags) {
    Weights& old = kLeaves == Leaves::kBack ? next_weights_ : weights_;
    Weights& made = kLeaves == Leaves::kBack ? weights_ : next_weights_;
    Scores scores;
    if (flags & Step::kFirst) take_queries(flags);
    const Slots visible = visible_in(step, flags);
    Block::keys().wait(step);
    start_scores(scores, step);
    start_sum(step - 1, old);

    float normalisers[2];
    if (flags & Step::kFirst) {
      finish(step - 1, normalisers);
    } else {
      Block::queue().release(step - 1);
    }
    const u32 next_flags = Block::await_step(step + 1);
    ptx::wgmma_wait<1>();
    if (sees_nothing(flags, visible)) {
      drop(scores, step, made);
    } else {
      to_logits(scores, step, flags, visible);
      weigh(scores, scale_in(step), made);
    }
    end_sum(step - 1);
    if constexpr (kLeaves == Leaves::kMoved) {
      keep_weights();
    } else {
      pin_weights();
    }
    if (flags & Step::kFirst) store(step - 1, normalisers);
    has_sum_ = !(flags & Step::kFirst);
    return next_flags;
  }

  ST_DEVICE void close(u32 step) {
    start_sum(step, weights_);
    float normalisers[2];
    finish(step, normalisers);
    end_sum(step);
    keep_weights();
    store(step, normalisers);
  }

  ST_DEVICE void take_queries(u32 flags) {
    has_few_rows_ = (flags & Step::kFew) != 0;
    if (items_ > 0) Block::queries().release(items_ - 1);
    Block::queries().wait(items_);
    queries_ = Block::address(Block::query_buffer(items_++)) + index_ * kSlabBytes;
  }

  ST_DEVICE Slots visible_in(u32 step, u32 flags) const {
    return flags & Step::kMasked
               ? visible_slots<Block>(params_, Block::entry(step), flags, consumer_warp())
               : Slots{};
  }

  ST_DEVICE float scale_in(u32 step) const {
    return late_scale<Block>(params_, Block::entry(step).item);
  }

  ST_DEVICE void start_scores(Scores& scores, u32 step) const {
    const Operand<kKeyPitch> keys(uniform(Block::address(Block::key_buffer(step))));
    const Operand<kQueryPitch> queries(queries_);
    ptx::wgmma_fence();
    ST_UNROLL
    for (int k = 0; k < kDepthSteps; ++k) {
      ptx::wgmma<kType, Major::kK, Major::kK>(scores, queries.columns(k), keys.columns(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  ST_DEVICE void start_sum(u32 step, Weights& weights) {
    const Operand<kKeyPitch> values(uniform(Block::address(Block::value_buffer(step))));
    Block::values().wait(step);
    ptx::pin(out_);
    ptx::wgmma_fence();
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      ptx::wgmma<kType, Major::kMN>(out_, weights[k], values.rows(k), has_sum_ || k > 0);
    }
    ptx::wgmma_commit();
  }

  ST_DEVICE void end_sum(u32 step) {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    Block::values().release(step);
  }

  /// A partial block often has whole strips that its function hides.
  ST_DEVICE static bool sees_nothing(u32 flags, const Slots& visible) {
    return Block::Functions::kHasMask && (flags & Step::kMasked) &&
           ptx::ballot((visible.of_row[0] | visible.of_row[1]) != 0) == 0;
  }

  ST_DEVICE void drop(Scores& scores, u32 step, Weights& made) {
    ptx::pin(scores);
    Block::keys().release(step);
    ST_UNROLL
    for (int i = 0; i < 4 * kKeySteps; ++i) made[i / 4][i % 4] = 0;
  }

  ST_DEVICE void to_logits(Scores& scores, u32 step, u32 flags, const Slots& visible) {
    ptx::pin(scores);
    Block::keys().release(step);
    transform_scores<Block>(scores, params_, Block::entry(step), consumer_warp());
    if (flags & Step::kMasked) hide(scores, visible);
    float unused[2];
    if (flags & Step::kFirst) raise_references(scores, scale_in(step), softmax_, unused);
  }

  ST_DEVICE void weigh(const Scores& logits, float scale, Weights& made) {
    float sums[2];
    exponentiate<kType>(logits, scale, softmax_, made, sums);
    if (may_have_outgrown(sums)) {
      float factors[2];
      raise_references(logits, scale, softmax_, factors);
      ptx::wgmma_wait<0>();
      ptx::pin(out_);
      scale_rows(out_, factors);
      exponentiate<kType>(logits, scale, softmax_, made, sums);
    }
    softmax_[0].sum += sums[0];
    softmax_[1].sum += sums[1];
  }

  /// Without the pin, the compiler merges both sets of registers and serialises the products.
  ST_DEVICE void keep_weights() {
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      ST_UNROLL
      for (int i = 0; i < 4; ++i) weights_[k][i] = next_weights_[k][i];
      ptx::pin(weights_[k]);
    }
  }

  /// Keeps both sets in their own registers until the sum has ended.
  ST_DEVICE void pin_weights() {
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      ptx::pin(weights_[k]);
      ptx::pin(next_weights_[k]);
    }
  }

  ST_DEVICE void finish(u32 last, float (&normalisers)[2]) {
    finish_rows<Block>(params_, Block::entry(last).item, softmax_, normalisers, consumer_warp());
    softmax_[0] = softmax_[1] = {};
  }

  ST_DEVICE void store(u32 last, const float (&normalisers)[2]) {
    scale_rows(out_, normalisers);
    store_results<Block>(params_, Block::entry(last).item, out_, consumer_warp());
    Block::queue().release(last);
  }

  const AttentionParams& params_;
  int index_;
  u32 items_ = 0;
  bool has_sum_ = false;  // whether out_ belongs to the item of weights_
  u32 queries_ = 0;       // the address of this warpgroup's rows
  bool has_few_rows_ = false;
  Weights next_weights_;
  Weights weights_;  // which the running product reads, but for Leaves::kBack
  float out_[Block::kWidth / 2] = {};
  SoftmaxRow softmax_[2];
};

template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void attend(const AttentionParams& params) {
  static_assert(Block::kRows == 2 * kSlabRows);
  // The three warpgroups start with 168 registers a thread.
  constexpr int kProducerRegisters =
      Block::kRotates ? 56 : mask::most(QueryLoader::kRegisters, KeyLoader::kRegisters);
  constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;
  init_block<Block, QueryLoader, KeyLoader>();
  const int warp = warp_index();
  if (warp >= kGroupWarps) {
    take_head_start<Block>(params);
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<Block>(params, warp / kGroupWarps - 1).run();
    return;
  }
  prepare_to_produce<Block, QueryLoader, KeyLoader>(params);
  ptx::shrink_registers<kProducerRegisters>();
  produce<Block, QueryLoader, KeyLoader>(params);
}

}  // namespace sparsetile::attn
