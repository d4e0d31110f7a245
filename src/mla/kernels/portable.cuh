#pragma once

// Sparse MLA on mma.sync, for 16 or 32 rows: heads, or neighbouring queries times their heads. A
// warp works on all the rows and on some of the columns, so each fragment of keys is loaded once
// for each product, and q and out stay in registers.
//
//   warp 0       planner    draws items and turns their lists into steps
//   warps 1-3    scorers    scores[rows, 16 keys] = q * keys^T, each over a third of the columns
//   warps 4-7    summers    each has the softmax of eight rows, and a quarter of the columns of
//                           out[rows, Dv] += weights * values
//   warps 8 on   loaders    each copies two or four of the keys, and widens them if they are FP8
//
// All but the planner move in turns. A turn is a slice of 16 keys or a boundary, and has a stage of
// the ring and one of two exchanges. Between two passes of kTurnBarrier:
//
//   loaders   start the copies of a later turn into the stage of t - 1, and complete turn t + 2
//   scorers   score turn t + 1 into its exchange
//   summers   weigh turn t, meet at kWeightsBarrier, and sum it
//
// Only the loaders wait for steps and release them. The others come to a step some turns later.

#include "device/warp_tile.cuh"
#include "mla/kernels/item_end.cuh"
#include "mla/kernels/planner.cuh"
#include "mla/kernels/slices.cuh"

namespace sparsetile::mla {

template <PortableStorage kStorage, int kLoadersArg>
struct PortableBlock : StepQueue<kStorage.schedule()> {
  static constexpr int kStages = kStorage.stages;
  static constexpr int kRowTiles = kStorage.rows / kMmaRows;
  static constexpr int kRowGroups = kStorage.rows / 8;
  static constexpr int kSummers = kGroupWarps;
  static constexpr int kLoaders = kLoadersArg;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kWeightsBarrier = 2;

  /// The part of an exchange that has eight rows' scores over one chunk. Once they are read, the
  /// first chunk's part takes the rows' weights, and what their sums so far are multiplied by.
  union Share {
    Floats2 scores[2][kWarpThreads];
    struct {
      u32 weights[2][kWarpThreads];
      float factors[8];
    } softmax;
  };
  static_assert(kChunks * kRowGroups * sizeof(Share) == kStorage.exchange_bytes());

  /// The offsets of a turn's buffers. Working them out from a count costs too many instructions.
  struct Turn {
    static constexpr u32 kStageBytes = kStorage.stage_bytes();
    static constexpr u32 kFirstExchange = kStorage.exchanges();
    static constexpr u32 kSecondExchange = kFirstExchange + kStorage.exchange_bytes();

    u32 stage = 0;
    u32 exchange = kFirstExchange;

    ST_DEVICE Share* shares(int chunk) const {
      return reinterpret_cast<Share*>(ptx::shared_memory() + exchange) + chunk * kRowGroups;
    }
    ST_DEVICE void advance() {
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
      exchange ^= kFirstExchange ^ kSecondExchange;
    }
  };

  ST_DEVICE static void pass_turn() {
    ptx::sync_threads(kTurnBarrier, (kChunks + kSummers + kLoaders) * kWarpThreads);
  }
};

/// The queue as scorers and summers see it.
template <class Block>
struct FollowedSteps {
  ST_DEVICE static u32 await_step(u32 step) {
    if (step == 0) Block::queue().wait(0);
    return uniform(Block::entry(step).flags);
  }
};

template <class Shape, class Block>
class PortableScorer {
 public:
  ST_DEVICE PortableScorer(const AttentionParams& params, int chunk)
      : params_(params), chunk_(chunk) {}

  ST_DEVICE void tile(u32 /*step*/, u32 /*flags*/) {
    ST_NO_UNROLL
    for (int slice = 0; slice < kTileSlices; ++slice) {
      score();
      end_turn();
    }
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    if (flags & Step::kStart) load_queries(Block::entry(step).item);
    end_turn();
  }

 private:
  static constexpr int kTiles = Block::kRowTiles;
  static constexpr int kAllSteps = Shape::kHeadDim / kStepDepth;
  static constexpr int kSlabs = (kAllSteps + kChunks * kSlabSteps - 1) / (kChunks * kSlabSteps);
  static constexpr int kSteps = kSlabs * kSlabSteps;

  ST_DEVICE bool has_step(int k) const {
    return (kChunks - 1) * kSteps + k < kAllSteps || chunk_ * kSteps + k < kAllSteps;
  }

  ST_DEVICE void end_turn() {
    Block::pass_turn();
    turn_.advance();
  }

  ST_DEVICE void load_queries(Item item) {
    ST_UNROLL
    for (int group = 0; group < Block::kRowGroups; ++group) {
      const RowPlace row(params_.tiling, item, 8 * group + lane_index() / 4);
      const i64 offset = row.exists ? offset_of(params_.q_rows, row.batch, row.query, row.head) : 0;
      const u32* pairs = static_cast<const u32*>(params_.q_rows.data) + (offset >> 1) +
                         (chunk_ * kSteps * kStepDepth + fragment_column()) / 2;
      ST_UNROLL
      for (int piece = 0; piece < 2 * kSteps; ++piece) {
        q_[piece / 2][group / 2][piece % 2 * 2 + group % 2] =
            row.exists && has_step(piece / 2) ? pairs[piece * kPieceColumns / 2] : 0;
      }
    }
  }

  ST_DEVICE void score() const {
    const u32 keys = Block::address(turn_.stage + chunk_ * kSlabs * kSliceSlabBytes);
    float scores[kTiles][kSliceKeys / 2] = {};
    ST_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      if (!has_step(k)) break;
      warp_product<Shape::kType, ptx::Major::kK, kSliceSlabBytes>(scores, q_[k], keys, 0, k);
    }
    auto* shares = turn_.shares(chunk_);
    ST_UNROLL
    for (int group = 0; group < Block::kRowGroups; ++group) {
      ST_UNROLL
      for (int j = 0; j < 2; ++j) {
        const int i = 4 * j + group % 2 * 2;
        shares[group].scores[j][lane_index()] = {scores[group / 2][i], scores[group / 2][i + 1]};
      }
    }
  }

  const AttentionParams& params_;
  int chunk_;
  typename Block::Turn turn_;
  u32 q_[kSteps][kTiles][4];
};

template <class Shape, class Block>
class PortableSummer {
 public:
  ST_DEVICE PortableSummer(const AttentionParams& params, int index)
      : params_(params), index_(index) {}

  ST_DEVICE void tile(u32 step, u32 flags) {
    u32 mask = flags & Step::kMasked ? own_mask(Block::entry(step)) : ~0U;
    ST_NO_UNROLL
    for (int slice = 0; slice < kTileSlices; ++slice, mask >>= 2) {
      Block::pass_turn();
      weigh(mask);
      if (has_columns()) sum();
      turn_.advance();
    }
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    Block::pass_turn();
    const Finished& finished = Block::entry(step).finished;
    if (has_rows() && (flags & (Step::kFinish | Step::kSuspend))) {
      store_factor(end_spread_row(params_, Block::entry(step), own_row(), softmax_));
    }
    if (flags & Step::kFinish) {
      ptx::sync_threads(Block::kWeightsBarrier, kThreads);
      rescale();
      store(finished.item);
    } else if (flags & Step::kSuspend) {
      ST_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        suspend_columns<Shape>(params_, finished.partial, out_[tile], index_ * kColumns,
                               tile * kMmaRows + lane_index() / 4);
      }
    }
    ST_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) clear(out_[tile]);
    softmax_ = {};
    turn_.advance();
  }

 private:
  static constexpr int kTiles = Block::kRowTiles;
  static constexpr Half kType = Shape::kType;
  static constexpr int kSlabs = (Shape::kValueDim - 1) / (Block::kSummers * kSlabColumns) + 1;
  static constexpr int kColumns = kSlabs * kSlabColumns;
  static constexpr int kThreads = Block::kSummers * kWarpThreads;

  ST_DEVICE bool has_rows() const {
    return Block::kRowGroups == Block::kSummers || index_ < Block::kRowGroups;
  }
  ST_DEVICE bool has_columns(int first = 0) const {
    return (Block::kSummers - 1) * kColumns + first < Shape::kValueDim ||
           index_ * kColumns + first < Shape::kValueDim;
  }
  ST_DEVICE int own_row() const { return 8 * index_ + lane_index() / 4; }

  /// This lane's four keys of slice `s` are bits 0, 1, 8 and 9 from bit `2 * s` on.
  ST_DEVICE u32 own_mask(const Step& step) const {
    const u32 query = params_.tiling.by_tile_heads.divide(own_row()) % kMaxTileQueries;
    const auto own = [&](int half) {
      return step.masks[query][half] >> fragment_column() & 0x03030303;
    };
    const u32 bits = own(0) | own(1) << 4;
    return bits | bits >> 14;
  }

  /// Turns every row's scores into weights. The references seldom move, and asking first would
  /// delay each turn, so the weights are made at once and made again if they do.
  ST_DEVICE void weigh(u32 mask) {
    float logits[4] = {};
    float sum = 0;
    if (has_rows()) {
      read_logits(logits, mask);
      ptx::sync_warp();  // the other lanes have read what this one overwrites
      sum = store_weights(logits);
    }
    if (ptx::sync_threads_any(Block::kWeightsBarrier, kThreads, softmax_.outgrown())) {
      if (has_rows()) {
        store_factor(softmax_.rebase(max_over_lanes<1, 4>(softmax_.peak)));
        sum = store_weights(logits);
      }
      ptx::sync_threads(Block::kWeightsBarrier, kThreads);
      rescale();
    }
    softmax_.sum = sum;
  }

  ST_DEVICE void read_logits(float (&logits)[4], u32 mask) {
    ST_UNROLL
    for (int j = 0; j < 2; ++j) {
      const auto part = [&](int chunk) {
        return turn_.shares(chunk)[index_].scores[j][lane_index()];
      };
      const Floats2 parts[kChunks] = {part(0), part(1), part(2)};
      logits[2 * j] = parts[0].low + parts[1].low + parts[2].low;
      logits[2 * j + 1] = parts[0].high + parts[1].high + parts[2].high;
    }
    ST_UNROLL
    for (int i = 0; i < 4; ++i) {
      logits[i] = mask & (1U << (i / 2 * 8 + i % 2)) ? logits[i] * params_.scale : -infinity();
      softmax_.observe(logits[i]);
    }
  }

  /// Gives the row's sum with these weights.
  ST_DEVICE float store_weights(const float (&logits)[4]) const {
    SoftmaxRow row = softmax_;
    ST_UNROLL
    for (int j = 0; j < 2; ++j) {
      const float low = row.weigh(logits[2 * j]);
      turn_.shares(0)[index_].softmax.weights[j][lane_index()] =
          ptx::pack<kType>(low, row.weigh(logits[2 * j + 1]));
    }
    return row.sum;
  }

  ST_DEVICE void store_factor(float factor) const {
    if (fragment_column() == 0) turn_.shares(0)[index_].softmax.factors[lane_index() / 4] = factor;
  }

  ST_DEVICE void rescale() {
    const auto* shares = turn_.shares(0);
    ST_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const float factors[2] = {shares[2 * tile].softmax.factors[lane_index() / 4],
                                shares[2 * tile + 1].softmax.factors[lane_index() / 4]};
      scale_rows(out_[tile], factors);
    }
  }

  /// Columns past the value's end sum whatever they find, and are never stored.
  ST_DEVICE void sum() {
    const int lane = lane_index();
    constexpr u32 kShareBytes = sizeof(typename Block::Share);
    const u32 first = ptx::shared_address(turn_.shares(0)) +
                      (lane / 8 % 2 * kShareBytes + (lane / 16 * 8 + lane % 8) * kPieceBytes);
    u32 weights[kTiles][4];
    ST_UNROLL
    for (int tile = 0; tile < kTiles; ++tile)
      ptx::load_matrices(weights[tile], first + 2 * tile * kShareBytes);
    warp_product<kType, ptx::Major::kMN, kSliceSlabBytes>(
        out_, weights, Block::address(turn_.stage + index_ * kSlabs * kSliceSlabBytes), 0, 0);
  }

  ST_DEVICE void store(Item item) const {
    ST_UNROLL
    for (int group = 0; group < Block::kRowGroups; ++group) {
      const RowPlace row(params_.tiling, item, 8 * group + lane_index() / 4);
      if (!row.exists) continue;
      u16* out = address_of<u16>(params_.out_rows, row.batch, row.query, row.head) +
                 index_ * kColumns + fragment_column();
      ST_UNROLL
      for (int j = 0; j < kColumns / 8; ++j) {
        if (!has_columns(8 * j)) break;
        const float* pair = &out_[group / 2][4 * j + group % 2 * 2];
        *reinterpret_cast<u32*>(out + 8 * j) = ptx::pack<kType>(pair[0], pair[1]);
      }
    }
  }

  const AttentionParams& params_;
  int index_;
  typename Block::Turn turn_;
  SoftmaxRow softmax_;
  float out_[kTiles][kColumns / 2] = {};
};

template <class Shape, int kRows, int kStages>
ST_DEVICE void attend_portable(const AttentionParams& params) {
  using Block = PortableBlock<PortableStorage{kRows, Shape::kHeadDim, kStages},
                              portable_loaders(kRows, Shape::kWidens)>;
  if (ptx::thread_index() == 0) Block::queue().init(1, Block::kLoaders);
  ptx::sync_block();
  const int warp = warp_index();
  if (warp == 0) {
    Planner<Block>(params).run();
  } else if (warp <= kChunks) {
    consume<FollowedSteps<Block>>(PortableScorer<Shape, Block>(params, warp - 1));
  } else if (warp < 2 * kGroupWarps) {
    consume<FollowedSteps<Block>>(PortableSummer<Shape, Block>(params, warp - kGroupWarps));
  } else {
    SliceLoader<Shape, Block>().run(params);
  }
}

}  // namespace sparsetile::mla
