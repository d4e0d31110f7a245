#pragma once

// Attention on cards without wgmma. block.cuh has the roles and the barrier protocol. A consumer
// warp takes a strip of 16 rows through each step in turn:
//
//   scores[16, keys] = q[16, D] * k^T
//   out[16, Dv]     += weights * v
//
// The two warps of a scheduler wait for each other only through the rings, so one takes its softmax
// while the other multiplies.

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
  /// `item` counts the block's items, and `strip` the strips of its tile.
  ST_DEVICE Strip(const AttentionParams& params, u32 item, int strip)
      : params_(params), item_(item), strip_(strip) {}

  /// Starts at `step`, which has `flags`. Moves on to the step after the item, and gives its flags.
  ST_DEVICE u32 run(u32& step, u32 flags) {
    if constexpr (Block::kHoldsQueries) hold_queries();
    while (true) {
      advance(step, flags);
      flags = Block::await_step(step + 1);
      if (flags & (Step::kFirst | Step::kStop)) break;
      Block::queue().release(step++);
    }
    if constexpr (!Block::kHoldsQueries) Block::queries().release(item_);
    store(Block::entry(step).item);
    if constexpr (Block::kStagesInQueries) Block::queries().release(item_);
    Block::queue().release(step++);
    return flags;
  }

 private:
  using Major = ptx::Major;
  using Scores = float[Block::kKeys / 2];
  static constexpr Half kType = Block::kType;
  static constexpr int kDepthSteps = Block::kDepth / kStepDepth;
  static constexpr int kKeySteps = Block::kKeys / kStepDepth;
  static constexpr int kQueryPitch = Block::kRows * kSlabRowBytes;
  static constexpr int kKeyPitch = Block::kKeys * kSlabRowBytes;

  ST_DEVICE void load_queries(u32 (&fragment)[4], int k) const {
    load_a<Major::kK, kQueryPitch>(fragment, Block::address(Block::query_buffer(item_)),
                                   consumer_warp() * kWarpRows, k);
  }

  ST_DEVICE void hold_queries() {
    ST_UNROLL
    for (int k = 0; k < kDepthSteps; ++k) load_queries(queries_[k], k);
    if constexpr (Block::kStagesInQueries) {
      ptx::sync_warp();
    } else {
      Block::queries().release(item_);
    }
  }

  ST_DEVICE void advance(u32 step, u32 flags) {
    const Step& entry = Block::entry(step);
    const Slots visible =
        flags & Step::kMasked ? visible_slots<Block>(params_, entry, flags, strip_) : Slots{};
    Scores scores = {};
    score(scores, step);
    transform_scores<Block>(scores, params_, entry, strip_);
    if (flags & Step::kMasked) hide(scores, visible);
    u32 weights[kKeySteps][4];
    weigh<kType>(scores, late_scale<Block>(params_, entry.item), softmax_, weights,
                 [&](const float(&factors)[2]) { scale_rows(out_, factors); });
    sum(weights, step);
  }

  ST_DEVICE void score(Scores& scores, u32 step) {
    const u32 keys = Block::address(Block::key_buffer(step));
    Block::keys().wait(step);
    ST_UNROLL
    for (int k = 0; k < kDepthSteps; ++k) {
      auto& queries = queries_[Block::kHoldsQueries ? k : 0];
      if constexpr (!Block::kHoldsQueries) load_queries(queries, k);
      warp_product<kType, Major::kK, kKeyPitch>(scores, queries, keys, 0, k);
    }
    Block::keys().release(step);
  }

  ST_DEVICE void sum(const u32 (&weights)[kKeySteps][4], u32 step) {
    const u32 values = Block::address(Block::value_buffer(step));
    Block::values().wait(step);
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      warp_product<kType, Major::kMN, kKeyPitch>(out_, weights[k], values, 0, k);
    }
    Block::values().release(step);
  }

  ST_DEVICE void store(const Item& item) {
    float normalisers[2];
    finish_rows<Block>(params_, item, softmax_, normalisers, strip_);
    scale_rows(out_, normalisers);
    store_results<Block>(params_, item, out_, strip_);
  }

  const AttentionParams& params_;
  u32 item_;
  int strip_;
  u32 queries_[Block::kHoldsQueries ? kDepthSteps : 1][4];
  float out_[Block::kWidth / 2] = {};
  SoftmaxRow softmax_[2];
};

template <class Block>
ST_DEVICE void consume_strips(const AttentionParams& params, int warp) {
  u32 step = 0;
  u32 flags = Block::await_step(step);
  for (u32 number = 0; !(flags & Step::kStop); ++number) {
    const Item& item = Block::entry(step).item;
    const int strip = first_strip<Block::kRows>(item) + warp;
    Block::queries().wait(number);
    if (ptx::ballot(strip * kWarpRows < item.rows) != 0) {
      flags = Strip<Block>(params, number, strip).run(step, flags);
    } else {
      Block::queries().release(number);
      flags = Block::pass_item(step);
    }
  }
}

template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void attend_portable(const AttentionParams& params) {
  init_block<Block, QueryLoader, KeyLoader>();
  const int warp = warp_index();
  if (warp >= kGroupWarps) {
    consume_strips<Block>(params, warp - kGroupWarps);
  } else {
    produce<Block, QueryLoader, KeyLoader>(params);
  }
}

}  // namespace sparsetile::attn
