#pragma once

// Sparse MLA for up to 16 heads over FP8 rows, on every card. The rows stay e4m3 in shared memory,
// and each product widens its own fragments in registers. That doubles the arithmetic of widening,
// but spares most of shared memory's traffic and every wait of one role for another.
//
// The last warp is the planner. The other sixteen take each step together:
//
//   copy    four rows of a later tile, or one row of a later item's q
//   score   16 keys over a quarter of the columns, in a team of four warps that share the keys
//   weigh   a quarter of the team's scores, added up: one register of the weights' fragment
//   sum     32 columns of out, over all the tile's keys

#include "device/ptx/mma.cuh"
#include "mla/kernels/item_end.cuh"
#include "mla/kernels/planner.cuh"
#include "mla/kernels/rows.cuh"

namespace sparsetile::mla {

template <class Shape, int kStagesArg>
struct DirectBlock : StepQueue<DirectStorage{Shape::kFormat, kStagesArg}.schedule()> {
  using Row = Fp8Row<Shape::kFormat>;
  static constexpr int kStages = kStagesArg;
  static constexpr DirectStorage kStorage{Shape::kFormat, kStages};
  static constexpr pages::Fp8Format kLayout = Row::kLayout;
  static constexpr int kPitch = kStorage.row_pitch();
  /// Rows of q start eight banks apart.
  static constexpr int kQueryPitch = Shape::kHeadDim * 2 + 32;
  static constexpr int kScalesAt =
      kLayout.trailer_bytes == 0 ? kLayout.quantised : kLayout.row_bytes;
  static constexpr int kThreads = kDirectWarps * kWarpThreads;
  static constexpr int kBarrier = 1;
  static constexpr int kFirstTeamBarrier = 2;

  ST_DEVICE static u32 stage(u32 step) { return step % kStages * kStorage.stage_bytes(); }
  ST_DEVICE static DirectScratch& scratch() {
    return *reinterpret_cast<DirectScratch*>(ptx::shared_memory() + kStorage.scratch());
  }
  ST_DEVICE static void sync() { ptx::sync_threads(kBarrier, kThreads); }
};

/// Starts this thread's copies for a step, and tells whether another step follows.
template <class Shape, class Block>
ST_DEVICE bool fetch_step(const AttentionParams& params, u32 step) {
  const u32 flags = Block::await_step(step);
  const Step& entry = Block::entry(step);
  const u32 thread = ptx::thread_index();
  if (flags & Step::kKeys) {
    constexpr int kBytes = Block::kLayout.row_bytes;
    const Keys& keys = params.keys[flags & Step::kExtra ? 1 : 0];
    const u32 byte = thread % 8 * kPieceBytes;
    const KeyRows<Shape::kAlignedKeys, Block::Row::kWholeLines> rows(keys, entry.item, byte);
    const i32 slot = entry.rows[thread / 8];
    const u8* source = rows.address(rows.locate(slot));
    const u32 row = Block::stage(step) + thread / 8 * Block::kPitch;
    ST_UNROLL
    for (int first = 0; first < kBytes; first += 8 * kPieceBytes) {
      if (first + 8 * kPieceBytes > kBytes && first + byte >= kBytes) continue;
      rows.fetch(row + byte + first, source + first, slot >= 0);
    }
    if (Block::kLayout.trailer_bytes != 0 && byte == 0) {
      Block::Row::template fetch_scales<Shape::kAlignedKeys>(row + Block::kScalesAt, keys, slot);
    }
  } else if (flags & Step::kStart) {
    const RowPlace row(params.tiling, entry.item, thread / kWarpThreads);
    const u8* source =
        static_cast<const u8*>(params.q_rows.data) +
        (row.exists ? offset_of(params.q_rows, row.batch, row.query, row.head) * 2 : 0);
    const u32 target =
        Block::address(Block::stage(step) + thread / kWarpThreads * Block::kQueryPitch);
    ST_NO_UNROLL
    for (int byte = lane_index() * kPieceBytes; byte < Shape::kHeadDim * 2;
         byte += kWarpThreads * kPieceBytes) {
      ptx::copy_async(target + byte, source + byte, row.exists);
    }
  }
  return flags & (Step::kKeys | Step::kStart);
}

template <class Shape, class Block>
class DirectWarp {
 public:
  ST_DEVICE DirectWarp(const AttentionParams& params, int warp) : params_(params), warp_(warp) {}

  ST_DEVICE void tile(u32 step, u32 flags) {
    float scores[8] = {};
    score(scores, Block::stage(step));
    Floats2 logits = add_up(scores);
    if (flags & Step::kMasked) hide(logits, Block::entry(step));
    weigh(logits);
    if (first_column() < Shape::kValueDim) sum(Block::stage(step));
  }

  ST_DEVICE void boundary(u32 step, u32 flags) {
    if (flags & (Step::kFinish | Step::kSuspend)) end_item(Block::entry(step), flags);
    if (flags & Step::kStart) take_queries(Block::stage(step));
    clear(out_);
    softmax_ = {};
  }

 private:
  using Row = typename Block::Row;
  static constexpr Half kType = Shape::kType;
  static constexpr pages::Fp8Format kLayout = Block::kLayout;
  static constexpr int kPitch = Block::kPitch;
  static constexpr int kTeams = kDirectWarps / kGroupWarps;
  static constexpr int kTeamKeys = kTileKeys / kTeams;
  static constexpr int kOutColumns = 32;
  /// The e4m3 columns that a warp scores. It also takes one step of the bfloat16 ones.
  static constexpr int kScoredSlabs = 2;
  static constexpr int kScoredSteps = kScoredSlabs * kSlabSteps;

  ST_DEVICE int team() const { return warp_ / kGroupWarps; }
  ST_DEVICE int member() const { return warp_ % kGroupWarps; }
  ST_DEVICE int first_column() const { return warp_ * kOutColumns; }
  /// The row of this lane's two logits. Eight warps have a share of it.
  ST_DEVICE int own_row() const { return warp_ % 2 * 8 + lane_index() / 4; }
  ST_DEVICE int scored_column(int slab) const {
    return (member() * kScoredSlabs + slab) * kSlabColumns;
  }
  ST_DEVICE bool scores_slab(int slab) const {
    return ((kGroupWarps - 1) * kScoredSlabs + slab) * kSlabColumns < kLayout.quantised ||
           scored_column(slab) < kLayout.quantised;
  }

  /// The address that this lane passes to move 16 rows of 32 bytes: the upper eight rows first.
  ST_DEVICE static u32 square_at(u32 offset) {
    const u32 lane = lane_index();
    return Block::address(offset) +
           ((lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * kPieceBytes);
  }

  /// A lane gets four neighbouring bytes of each key, so q's columns are dealt alike.
  ST_DEVICE void take_queries(u32 stage) {
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u8* row = Block::at(stage + (half * 8 + lane_index() / 4) * Block::kQueryPitch);
      const auto* fours = reinterpret_cast<const u64*>(row + scored_column(0) * 2);
      ST_UNROLL
      for (int k = 0; k < kScoredSteps; ++k) {
        const u64 four = fours[4 * k + lane_index() % 4];
        q_[k][half] = static_cast<u32>(four);
        q_[k][2 + half] = static_cast<u32>(four >> 32);
      }
      const auto* pairs = reinterpret_cast<const u32*>(row + kLayout.quantised * 2) + 8 * member();
      q_tail_[half] = pairs[lane_index() % 4];
      q_tail_[2 + half] = pairs[4 + lane_index() % 4];
    }
  }

  ST_DEVICE void score(float (&scores)[8], u32 stage) const {
    const u32 keys = stage + team() * kTeamKeys * kPitch;
    float scales[2 * kScoredSlabs];
    ST_UNROLL
    for (int i = 0; i < 2 * kScoredSlabs; ++i) {
      const u32 row = keys + (i % 2 * 8 + lane_index() / 4) * kPitch;
      const int group = member() * (kScoredSlabs * kSlabColumns / kLayout.group) +
                        (scores_slab(i / 2) ? i / 2 * kSlabColumns / kLayout.group : 0);
      scales[i] = Row::scale_at(row + Block::kScalesAt, group);
    }
    Words4 tail;
    ptx::load_matrices(tail.word, square_at(keys + kLayout.tail_at() + member() * kStepDepth * 2));
    ptx::mma<kType>(scores, q_tail_, from_bfloat16<kType>(tail).word);
    if (are_simple(scales)) {
      score_bytes<SimpleScale>(scores, keys, scales);
    } else {
      score_bytes<AnyScale>(scores, keys, scales);
    }
  }

  template <class Scale>
  ST_DEVICE void score_bytes(float (&scores)[8], u32 keys,
                             const float (&scales)[2 * kScoredSlabs]) const {
    ST_UNROLL
    for (int k = 0; k < kScoredSteps; k += 2) {
      const int slab = k / kSlabSteps;
      if (!scores_slab(slab)) break;
      u32 words[4];
      ptx::load_matrices(words, square_at(keys + scored_column(0)) + k * kStepDepth);
      const u32 upper = Scale::prepare(scales[2 * slab]);
      const u32 lower = Scale::prepare(scales[2 * slab + 1]);
      ST_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Words4 numbers{{Scale::template times<0>(words[i], upper),
                              Scale::template times<2>(words[i], upper),
                              Scale::template times<0>(words[2 + i], lower),
                              Scale::template times<2>(words[2 + i], lower)}};
        ptx::mma<kType>(scores, q_[k + i], from_bfloat16<kType>(numbers).word);
      }
    }
  }

  /// Member `m` of a team gets every member's pair `m`, and gives its logits.
  ST_DEVICE Floats2 add_up(const float (&scores)[8]) const {
    DirectScratch::Share* shares = Block::scratch().shares + team() * kGroupWarps;
    Floats2 own = {};
    ST_UNROLL
    for (int m = 0; m < kGroupWarps; ++m) {
      const Floats2 pair = {scores[2 * m], scores[2 * m + 1]};
      if (m == member()) {
        own = pair;
      } else {
        shares[m].scores[(m ^ member()) - 1][lane_index()] = pair;
      }
    }
    ptx::sync_threads(Block::kFirstTeamBarrier + team(), kGroupThreads);
    ST_UNROLL
    for (const auto& part : shares[member()].scores) {
      const Floats2 pair = part[lane_index()];
      own = {own.low + pair.low, own.high + pair.high};
    }
    ptx::sync_warp();  // the other lanes have read what this one's weights overwrite
    return {own.low * params_.scale, own.high * params_.scale};
  }

  ST_DEVICE void hide(Floats2& logits, const Step& step) const {
    const int key = warp_ / 2 * 8 + fragment_column();
    const u32 mask = step.masks[0][key / 32] >> key % 32;
    if (!(mask & 1)) logits.low = -infinity();
    if (!(mask & 2)) logits.high = -infinity();
  }

  /// The references seldom move, so the weights are made at once, and made again if they do.
  ST_DEVICE void weigh(const Floats2& logits) {
    softmax_.observe(logits.low);
    softmax_.observe(logits.high);
    float sum = store_weights(logits);
    if (ptx::sync_threads_any(Block::kBarrier, Block::kThreads, softmax_.outgrown())) {
      share_row(Block::scratch().peaks, max_over_lanes<1, 4>(softmax_.peak));
      Block::sync();
      store_factor(softmax_.rebase(max_over_lanes<1, 4>(shared_peak())));
      sum = store_weights(logits);
      Block::sync();
      rescale();
    }
    softmax_.sum = sum;
  }

  /// Gives the row's sum with these weights.
  ST_DEVICE float store_weights(const Floats2& logits) const {
    SoftmaxRow row = softmax_;
    const float low = row.weigh(logits.low);
    Block::scratch().shares[warp_].weights[lane_index()] =
        ptx::pack<kType>(low, row.weigh(logits.high));
    return row.sum;
  }

  // Each warp writes one number for each of its rows, and a row's four lanes read two each.
  ST_DEVICE void share_row(DirectScratch::RowShares& shares, float value) const {
    if (fragment_column() == 0) shares[own_row()][warp_ / 2] = value;
  }
  ST_DEVICE const float* two_shares(const DirectScratch::RowShares& shares) const {
    return shares[own_row()] + fragment_column();
  }
  ST_DEVICE float shared_peak() const {
    const float* peaks = two_shares(Block::scratch().peaks);
    return ptx::max(peaks[0], peaks[1]);
  }

  ST_DEVICE void store_factor(float factor) const {
    if (warp_ < 2 && fragment_column() == 0) Block::scratch().factors[own_row()] = factor;
  }

  ST_DEVICE void rescale() {
    const float* all = Block::scratch().factors;
    const float factors[2] = {all[lane_index() / 4], all[8 + lane_index() / 4]};
    scale_rows(out_, factors);
  }

  ST_DEVICE void sum(u32 stage) {
    if (Shape::kValueDim > kLayout.quantised && first_column() >= kLayout.quantised) {
      return sum_tail(stage);
    }
    float scales[2];
    ST_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales[i] = Row::scale_at(stage + (2 * lane_index() + i) * kPitch + Block::kScalesAt,
                                static_cast<u32>(first_column()) / kLayout.group);
    }
    if (are_simple(scales)) {
      sum_bytes(stage, SimpleScalePair(scales[0], scales[1]));
    } else {
      sum_bytes(stage, AnyScalePair(scales[0], scales[1]));
    }
  }

  /// Lane `l` holds the scales of keys `2 * l` and the next.
  template <class ScalePair>
  ST_DEVICE void sum_bytes(u32 stage, const ScalePair& own_scales) {
    ST_UNROLL
    for (int k = 0; k < kTeams; ++k) {
      u32 words[4];
      ptx::load_transposed_matrices(words,
                                    square_at(stage + first_column()) + k * kTeamKeys * kPitch);
      const ScalePair upper = own_scales.of_lane(8 * k + lane_index() % 4);
      const ScalePair lower = own_scales.of_lane(8 * k + 4 + lane_index() % 4);
      add_values(k, [&](int i) {
        return Words4{{upper.template times<0>(words[i]), lower.template times<0>(words[2 + i]),
                       upper.template times<1>(words[i]), lower.template times<1>(words[2 + i])}};
      });
    }
  }

  /// bfloat16 values, dealt to the lanes as sum_bytes has the others.
  ST_DEVICE void sum_tail(u32 stage) {
    const u8* first =
        Block::at(stage + kLayout.tail_at() + (first_column() - kLayout.quantised) * 2 +
                  fragment_column() * kPitch + lane_index() / 4 * 4);
    ST_NO_UNROLL
    for (int k = 0; k < kTeams; ++k) {
      add_values(k, [&](int i) {
        const auto pair = [&](int key) {
          return *reinterpret_cast<const u32*>(first + (k * kTeamKeys + key) * kPitch + i * 32);
        };
        const auto even = [&](int key) { return (pair(key) & 0xFFFF) | pair(key + 1) << 16; };
        const auto odd = [&](int key) { return pair(key) >> 16 | (pair(key + 1) & 0xFFFF0000); };
        return Words4{{even(0), even(8), odd(0), odd(8)}};
      });
    }
  }

  /// Adds team `k`'s keys. `values(i)` gives the even ones of the `i`th 16 columns, then the odd.
  template <class Values>
  ST_DEVICE void add_values(int k, Values values) {
    const DirectScratch::Share* shares = Block::scratch().shares + k * kGroupWarps;
    u32 weights[4];
    ptx::load_matrices(
        weights, ptx::shared_address(shares + lane_index() / 8) + lane_index() % 8 * kPieceBytes);
    u32 numbers[8];
    ST_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Words4 sixteen = from_bfloat16<kType>(values(i));
      ST_UNROLL
      for (int j = 0; j < 4; ++j) numbers[4 * i + j] = sixteen.word[j];
    }
    ptx::mma<kType>(out_, weights, numbers);
  }

  ST_DEVICE void end_item(const Step& step, u32 flags) {
    if (flags & Step::kSuspend) suspend(step.finished.partial);
    share_row(Block::scratch().peaks, max_over_lanes<1, 4>(softmax_.peak));
    share_row(Block::scratch().sums, sum_over_lanes<1, 4>(softmax_.sum));
    Block::sync();
    if (warp_ < 2) {
      const float* sums = two_shares(Block::scratch().sums);
      SoftmaxRow row = {softmax_.reference, shared_peak(), sums[0] + sums[1]};
      store_factor(end_spread_row(params_, step, own_row(), row));
    }
    if (flags & Step::kSuspend) return;
    Block::sync();
    rescale();
    store(step.finished.item);
  }

  /// Calls `action` with this lane's runs of four columns in the upper or the lower row.
  template <class Action>
  ST_DEVICE void for_runs(int half, Action action) const {
    if (first_column() >= Shape::kValueDim) return;
    ST_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float* even = out_ + 8 * i + 2 * half;
      action(first_column() + 16 * i + lane_index() % 4 * 4,
             Floats4{{even[0], even[4], even[1], even[5]}});
    }
  }

  ST_DEVICE void suspend(i32 partial) const {
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* row = partial_sums<Shape>(params_, partial, 8 * half + lane_index() / 4);
      if (row == nullptr) continue;
      for_runs(half, [&](int column, const Floats4& run) {
        *reinterpret_cast<Floats4*>(row + partial_column(column)) = run;
      });
    }
  }

  ST_DEVICE void store(Item item) const {
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowPlace row(params_.tiling, item, 8 * half + lane_index() / 4);
      if (!row.exists) continue;
      u16* out = address_of<u16>(params_.out_rows, row.batch, row.query, row.head);
      for_runs(half, [&](int column, const Floats4& run) {
        *reinterpret_cast<u64*>(out + column) = pack_run<kType>(run);
      });
    }
  }

  const AttentionParams& params_;
  int warp_;
  SoftmaxRow softmax_;
  u32 q_[kScoredSteps][4];
  u32 q_tail_[4];
  float out_[kOutColumns / 2] = {};
};

template <class Shape, int kStages>
ST_DEVICE void attend_direct(const AttentionParams& params) {
  using Block = DirectBlock<Shape, kStages>;
  if (ptx::thread_index() == 0) Block::queue().init(1, kDirectWarps);
  ptx::sync_block();
  const int warp = warp_index();
  if (warp == kDirectWarps) return Planner<Block>(params).run();

  DirectWarp<Shape, Block> role(params, warp);
  bool fetches = true;
  for (u32 ahead = 0;; ++ahead) {
    const bool filled = ahead >= kStages - 1;
    if (filled) {
      // The oldest copies have landed, and every warp has left the stage before theirs.
      ptx::wait_for_copy_groups<kStages - 2>();
      Block::sync();
    }
    if (fetches) fetches = fetch_step<Shape, Block>(params, ahead);
    ptx::commit_copies();
    if (!filled) continue;

    const u32 step = ahead - (kStages - 1);
    const u32 flags = uniform(Block::entry(step).flags);
    if (flags & Step::kKeys) {
      role.tile(step, flags);
    } else {
      role.boundary(step, flags);
    }
    if (!(flags & (Step::kKeys | Step::kStart))) return;
    Block::queue().release(step);
  }
}

}  // namespace sparsetile::mla
