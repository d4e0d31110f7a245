#pragma once

// Attention on cards without wgmma. block.cuh has the roles and the barrier protocol. A consumer
// warp takes a strip of 16 rows through each step in turn:
//
//   scores[16, keys] = q[16, D] * k^T
//   out[16, Dv]     += weights * v
//
// The peaks of the logits are checked first. The exponentials then need no second try, and run
// among the sum's products. Barriers are tested among the products before, so most steps wait for
// none.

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
        corners_(opaque(b_address<Major::kK, kKeyPitch>(0, 0, 0) << kKeyCornerShift |
                        (Block::query_buffer(item.number) + consumer_warp() * kStripBytes +
                         b_address<Major::kMN, kKeyPitch>(0, 0, 0)))) {}

  /// Of the item's tile.
  ST_DEVICE static int strip_in(const Item& item) {
    return first_strip<Block::kRows>(item) + consumer_warp();
  }

  /// Starts at `step`, which has `flags`. Moves on to the step after the item, and gives its flags.
  ST_DEVICE u32 run(u32& step, u32 flags) {
    ST_UNROLL
    for (int k = 0; k < kHeldSteps; ++k) load_queries(held_[k], k);
    ptx::sync_warp();
    Block::keys().wait(step);
    while (true) {
      Scores logits;
      const bool can_sum = score(logits, step);
      const float scale = late_scale<Block>(params_, Block::entry(step).item);
      if (ptx::ballot((flags != 0) | !can_sum | nears_limit(logits, scale)) != 0) {
        prepare(logits, scale, step, flags);
        Block::values().wait(step);
        Block::queue().wait(step + 1);
      }
      // These come ahead, or the first product would be short of registers on Ampere.
      const Weights first = weigh(logits, scale, 0);
      flags = uniform(Block::entry(step + 1).flags);
      const bool has_keys = sum(logits, scale, first, step);
      if (flags & (Step::kFirst | Step::kStop)) break;
      Block::queue().release(step++);
      if (!has_keys) Block::keys().wait(step);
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
  /// Only the plainest loop has registers to spare, and it has fewer in Blackwell's code.
  static constexpr bool kIsPlain = Block::kScaling == Scaling::kPositive &&
                                   !Block::Functions::kHasMask && !Block::Functions::kHasScore &&
                                   !Block::kConverts && Block::kDepth <= 2 * kSlabColumns;
  /// The longest steps need their registers, and gain least from holding queries in them.
  static constexpr bool kGainsByHolding =
      Block::kStagesInQueries || (Block::kKeys < kMostStepKeys && (kIsPlain || kArch < 100));
  /// A mask function's answers are staged while the queries are still in use. Results are not.
  static constexpr bool kMustHold = Block::kStagesInQueries && Block::Functions::kHasMask;
  /// The queries' first slab stays in registers. The scales of e4m3 pages leave too few for it.
  static constexpr bool kHolds = kMustHold || (kGainsByHolding && !Block::kWidens);
  /// A second slab spares shared memory 6% of its reads.
  static constexpr bool kHoldsTwo = kIsPlain && kArch < 100;
  static constexpr int kHeldSteps =
      kHolds ? mask::least(kDepthSteps, (kHoldsTwo ? 2 : 1) * kSlabSteps) : 0;
  static constexpr int kKeySteps = Block::kKeys / kStepDepth;
  static constexpr int kQueryPitch = Block::kRows * kSlabRowBytes;
  static constexpr int kKeyPitch = Block::kKeys * kSlabRowBytes;
  static constexpr u32 kStripBytes = kWarpRows * kSlabRowBytes;
  static constexpr int kKeyCornerShift = 20;

  /// Of 16 keys.
  struct Weights {
    u32 fragment[1][4];
    float sums[2];
  };

  // This lane's offsets in the first square of 16 x 16 numbers. The lanes of a left operand lie as
  // those of a transposed right one.
  ST_DEVICE u32 key_corner() const { return corners_ >> kKeyCornerShift; }
  ST_DEVICE u32 query_corner() const { return corners_ % (1 << kKeyCornerShift); }
  ST_DEVICE u32 value_corner() const { return corners_ % kStripBytes; }

  ST_DEVICE void load_queries(u32 (&fragment)[4], int k) const {
    ptx::load_matrices(fragment,
                       square_from<Major::kK, kQueryPitch>(Block::address(query_corner()), 0, k));
  }

  template <Major kMajor, int kCount>
  ST_DEVICE static void multiply(float (&d)[kCount], const u32 (&a)[4], u32 corner, int k) {
    u32 addresses[kCount / 8];
    ST_UNROLL
    for (int j = 0; j < kCount / 8; ++j) {
      addresses[j] = square_from<kMajor, kKeyPitch>(corner, j * kStepDepth, k);
    }
    ptx::mma_from_shared<kType, kMajor>(d, a, addresses);
  }

  /// Gives true if the step's values and the next step have come.
  ST_DEVICE bool score(Scores& logits, u32 step) const {
    const u32 keys = Block::address(Block::key_buffer(step)) + key_corner();
    clear(logits);
    ST_UNROLL
    for (int k = 0; k < kHeldSteps; ++k) {
      multiply<Major::kK>(logits, held_[k], keys, k);
    }
    ST_UNROLL
    for (int k = kHeldSteps; k < kDepthSteps; ++k) {
      u32 queries[4];
      load_queries(queries, k);
      multiply<Major::kK>(logits, queries, keys, k);
    }
    const bool can_sum = Block::values().has(step) & Block::queue().has(step + 1);
    Block::keys().release(step);
    transform_scores<Block>(logits, params_, Block::entry(step), strip_);
    return can_sum;
  }

  /// Whether one of this thread's logits may have outgrown its reference.
  ST_DEVICE bool nears_limit(const Scores& logits, float scale) const {
    float peaks[2] = {ptx::max(logits[0], logits[1]), ptx::max(logits[2], logits[3])};
    ST_UNROLL
    for (int i = 4; i < Block::kKeys / 2; ++i)
      peaks[i / 2 % 2] = ptx::max(peaks[i / 2 % 2], logits[i]);
    // This rounds differently from `rebase`, which has the last word.
    return ptx::max(ptx::fma(peaks[0], scale, -softmax_[0].reference),
                    ptx::fma(peaks[1], scale, -softmax_[1].reference)) > SoftmaxRow::kSlack - 1;
  }

  /// Changes no bit of a row that hides nothing and keeps its reference.
  ST_DEVICE void prepare(Scores& logits, float scale, u32 step, u32 flags) {
    hide(logits, visible_slots<Block>(params_, Block::entry(step), flags, strip_));
    float factors[2];
    raise_references(logits, scale, softmax_, factors);
    scale_rows(out_, factors);
    // Loading the second slab again lends its registers to the masks.
    ST_UNROLL
    for (int k = kSlabSteps; k < kHeldSteps; ++k) load_queries(held_[k], k);
  }

  /// For the `k`th 16 keys.
  ST_DEVICE Weights weigh(const Scores& logits, float scale, int k) const {
    float some[8];
    ST_UNROLL
    for (int i = 0; i < 8; ++i) some[i] = logits[8 * k + i];
    Weights weights;
    exponentiate<kType>(some, scale, softmax_, weights.fragment, weights.sums);
    return weights;
  }

  /// Gives true if the next step's keys have come.
  ST_DEVICE bool sum(const Scores& logits, float scale, const Weights& first, u32 step) {
    const u32 values = Block::address(Block::value_buffer(step)) + value_corner();
    ST_UNROLL
    for (int k = 0; k < kKeySteps; ++k) {
      const Weights weights = k == 0 ? Weights{first} : weigh(logits, scale, k);
      softmax_[0].sum += weights.sums[0];
      softmax_[1].sum += weights.sums[1];
      multiply<Major::kMN>(out_, weights.fragment[0], values, k);
    }
    const bool has_keys = Block::keys().has(step + 1);
    Block::values().release(step);
    return has_keys;
  }

  ST_DEVICE void store(const Item& item) {
    float normalisers[2];
    finish_rows<Block>(params_, item, softmax_, normalisers, strip_);
    scale_rows(out_, normalisers);
    store_results<Block>(params_, item, out_, strip_);
  }

  const AttentionParams& params_;
  int strip_;
  u32 corners_;  // No register is left for a second.
  u32 held_[2 * kSlabSteps][4];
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
