#pragma once

// Attention on cards without wgmma. block.cuh has the roles and the barrier protocol. A consumer
// warp takes a strip of 16 rows through each step in turn:
//
//   scores[16, keys] = q[16, D] * k^T
//   out[16, Dv]     += weights * v
//
// Warps w and w + 4 share a scheduler. Left alone they run in step, and leave shared memory idle
// during their exponentials. So they meet once a step: the first after its sum, the second before.

#include "attention/kernels/epilogue.cuh"
#include "attention/kernels/logits.cuh"
#include "attention/kernels/producer.cuh"
#include "attention/kernels/weights.cuh"
#include "device/warp_tile.cuh"

namespace sparsetile::attn {

/// One warp's rows of one item.
template <class Block>
class Strip {
 public:
  ST_DEVICE Strip(const AttentionParams& params, const Item& item)
      : params_(params),
        strip_(strip_in(item)),
        queries_(Block::address(Block::query_buffer(item.number))) {}

  /// Of the item's tile.
  ST_DEVICE static int strip_in(const Item& item) {
    return first_strip<Block::kRows>(item) + consumer_warp();
  }

  /// Starts at `step`, which has `flags`. Moves on to the step after the item, and gives its flags.
  ST_DEVICE u32 run(u32& step, u32 flags) {
    ST_UNROLL
    for (int k = 0; k < kHeldSteps; ++k) load_queries(held_[k], k);
    ptx::sync_warp();
    while (true) {
      Block::keys().wait(step);
      if (flags != 0 || !weigh_plainly(step)) weigh_carefully(step, flags);
      Block::keys().release(step);
      flags = sum(step);
      if (flags & (Step::kFirst | Step::kStop)) break;
      Block::queue().release(step++);
    }
    const Item& item = Block::entry(step).item;
    if constexpr (!Block::kStagesInQueries) Block::queries().release(item.number);
    store(item);
    if constexpr (Block::kStagesInQueries) Block::queries().release(item.number);
    Block::queue().release(step++);
    return flags;
  }

 private:
  using Major = ptx::Major;
  using Scores = float[Block::kKeys / 2];
  static constexpr Half kType = Block::kType;
  static constexpr int kDepthSteps = Block::kDepth / kStepDepth;
  /// The queries' first slab stays in registers, which frees its memory for staging. The longest
  /// steps need those registers, and gain least from them.
  static constexpr bool kHolds = Block::kStagesInQueries || Block::kKeys < kMostStepKeys;
  /// A second slab spares shared memory 6% of its reads. Only the plainest loop has the registers
  /// for it, and not in Blackwell's code.
  static constexpr bool kHoldsTwo = Block::kScaling == Scaling::kPositive &&
                                    !Block::Functions::kHasMask && !Block::Functions::kHasScore &&
                                    !Block::kConverts && kArch < 100 &&
                                    Block::kDepth <= 2 * kSlabColumns;
  static constexpr int kHeldSteps =
      kHolds ? mask::least(kDepthSteps, (kHoldsTwo ? 2 : 1) * kSlabSteps) : 0;
  static constexpr int kKeySteps = Block::kKeys / kStepDepth;
  static constexpr int kQueryPitch = Block::kRows * kSlabRowBytes;
  static constexpr int kKeyPitch = Block::kKeys * kSlabRowBytes;

  ST_DEVICE void load_queries(u32 (&fragment)[4], int k) const {
    load_a<Major::kK, kQueryPitch>(fragment, queries_, consumer_warp() * kWarpRows, k);
  }

  /// For a step that hides nothing. It has no branch, so the first exponentials run among the last
  /// products. It gives false if a reference may have to be raised: no logit is kept for that.
  ST_DEVICE bool weigh_plainly(u32 step) {
    Scores logits;
    score(logits, step);
    float sums[2];
    exponentiate<kType>(logits, scale_in(step), softmax_, weights_, sums);
    if (may_have_outgrown(sums)) return false;
    add(sums);
    return true;
  }

  ST_DEVICE void weigh_carefully(u32 step, u32 flags) {
    Scores logits;
    score(logits, step);
    hide(logits, visible_slots<Block>(params_, Block::entry(step), flags, strip_));
    float factors[2];
    raise_references(logits, scale_in(step), softmax_, factors);
    scale_rows(out_, factors);
    float sums[2];
    exponentiate<kType>(logits, scale_in(step), softmax_, weights_, sums);
    add(sums);
  }

  ST_DEVICE float scale_in(u32 step) const {
    return late_scale<Block>(params_, Block::entry(step).item);
  }

  ST_DEVICE void add(const float (&sums)[2]) {
    softmax_[0].sum += sums[0];
    softmax_[1].sum += sums[1];
  }

  ST_DEVICE void score(Scores& logits, u32 step) const {
    const u32 keys = Block::address(Block::key_buffer(step));
    clear(logits);
    ST_UNROLL
    for (int k = 0; k < kHeldSteps; ++k) {
      warp_product<kType, Major::kK, kKeyPitch>(logits, held_[k], keys, 0, k);
    }
    ST_UNROLL
    for (int k = kHeldSteps; k < kDepthSteps; ++k) {
      u32 queries[4];
      load_queries(queries, k);
      warp_product<kType, Major::kK, kKeyPitch>(logits, queries, keys, 0, k);
    }
    transform_scores<Block>(logits, params_, Block::entry(step), strip_);
  }

  /// Gives the next step's flags, whose load hides among the products.
  ST_DEVICE u32 sum(u32 step) {
    const u32 values = Block::address(Block::value_buffer(step));
    const bool meets = has_partner(Block::entry(step).item);
    if (ptx::ballot(meets && strip_ >= kGroupWarps) != 0) meet_partner();
    Block::values().wait(step);
    const u32 next_flags = Block::await_step(step + 1);
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      warp_product<kType, Major::kMN, kKeyPitch>(out_, weights_[k], values, 0, k);
    }
    Block::values().release(step);
    if (ptx::ballot(meets && strip_ < kGroupWarps) != 0) meet_partner();
    return next_flags;
  }

  /// Whether the other warp of this one's scheduler has rows too.
  ST_DEVICE bool has_partner(const Item& item) const {
    return Block::kConsumerWarps > kGroupWarps && (strip_ | kGroupWarps) * kWarpRows < item.rows;
  }

  ST_DEVICE void meet_partner() const {
    ptx::sync_threads(1 + (strip_ & (kGroupWarps - 1)), 2 * kWarpThreads);
  }

  ST_DEVICE void store(const Item& item) {
    float normalisers[2];
    finish_rows<Block>(params_, item, softmax_, normalisers, strip_);
    scale_rows(out_, normalisers);
    store_results<Block>(params_, item, out_, strip_);
  }

  const AttentionParams& params_;
  int strip_;
  u32 queries_;  // the address of the item's
  u32 held_[2 * kSlabSteps][4];
  u32 weights_[kKeySteps][4];
  float out_[Block::kWidth / 2] = {};
  SoftmaxRow softmax_[2];
};

template <class Block>
ST_DEVICE void consume_strips(const AttentionParams& params) {
  u32 step = 0;
  u32 flags = Block::await_step(step);
  while (!(flags & Step::kStop)) {
    const Item& item = Block::entry(step).item;
    Block::queries().wait(item.number);
    if (ptx::ballot(Strip<Block>::strip_in(item) * kWarpRows < item.rows) != 0) {
      flags = Strip<Block>(params, item).run(step, flags);
    } else {
      Block::queries().release(item.number);
      flags = Block::pass_item(step);
    }
  }
}

template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void attend_portable(const AttentionParams& params) {
  init_block<Block, QueryLoader, KeyLoader>();
  if (warp_index() >= kGroupWarps) {
    consume_strips<Block>(params);
  } else {
    prepare_to_produce<Block, QueryLoader, KeyLoader>(params);
    produce<Block, QueryLoader, KeyLoader>(params);
  }
}

}  // namespace sparsetile::attn
