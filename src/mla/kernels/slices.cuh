#pragma once

// How the portable kernel's loaders fill the ring. Some lanes of one warp copy a row of each slice,
// and later widen that same row in place if it is FP8, so no warp waits for another in between.

#include "mla/kernels/rows.cuh"

namespace sparsetile::mla {

inline constexpr int kTileSlices = kTileKeys / kSliceKeys;

/// One row of a stage, as one of its 8 or 16 lanes sees it. In a round, each takes a piece.
template <class Shape, int kLanes>
class SliceRow {
 public:
  using Rows = KeyRows<Shape::kAlignedKeys>;

  ST_DEVICE explicit SliceRow(u32 stage) : stage_(stage) {}

  ST_DEVICE static int index() { return thread() / kLanes % kSliceKeys; }

  ST_DEVICE static Rows rows_of(const Keys& keys, const Item& item) {
    return {keys, item, lane() * kPieceColumns * column_stride(keys)};
  }

  /// `code` is what `rows` makes of `slot`.
  template <KeyFormat kFormat>
  ST_DEVICE void fetch(const Keys& keys, const Rows& rows, u32 code, const i32& slot) const {
    const u8* source = rows.address(code);
    const bool present = code != Rows::kAbsent;
    const auto fetch_columns = [&](u32 target, const u8* first, int columns) {
      ST_UNROLL
      for (int column = 0; column < columns; column += kRoundColumns) {
        if (!has_piece(column, columns)) continue;
        rows.fetch(target + slab_of(column), first + column * column_stride(keys), present);
      }
    };
    if constexpr (kFormat == KeyFormat::kPlain) {
      fetch_columns(own_piece(0), source, Shape::kHeadDim);
    } else {
      constexpr pages::Fp8Format kLayout = Fp8Row<kFormat>::kLayout;
      fetch_columns(landed(0, lane() * kPieceBytes), source, kLayout.quantised / 2);
      fetch_columns(own_piece(kLayout.quantised), source + kLayout.tail_at(), kSlabColumns);
      if (lane() != 0) return;
      if constexpr (kLayout.trailer_bytes == 0) {
        rows.fetch(scales_at(), source + kLayout.quantised, present);
      } else {
        Fp8Row<kFormat>::template fetch_scales<Shape::kAlignedKeys>(scales_at(), keys, slot);
      }
    }
  }

  /// A whole warp calls it, once each lane's copies have landed.
  template <KeyFormat kFormat>
  ST_DEVICE void widen() const {
    using Row = Fp8Row<kFormat>;
    constexpr int kRounds = (Row::kLayout.quantised + kRoundColumns - 1) / kRoundColumns;
    ptx::sync_warp();
    const Words4 scales = piece_at(scales_at());
    Numbers numbers[kRounds];
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      numbers[round] = *reinterpret_cast<const Numbers*>(
          ptx::shared_memory() + landed(round * kRoundColumns, lane() * kPieceColumns));
    }
    ptx::sync_warp();  // the row's other lanes have read what this one overwrites
    if (Row::all_simple(scales)) {
      store_widened<Row, SimpleScale>(numbers, scales);
    } else {
      store_widened<Row, AnyScale>(numbers, scales);
    }
    if (Shape::kType != Half::kBFloat16 && has_piece(0, kSlabColumns)) {
      Words4& tail = piece_at(own_piece(Row::kLayout.quantised));
      tail = from_bfloat16<Shape::kType>(tail);
    }
  }

 private:
  static constexpr int kRoundColumns = kLanes * kPieceColumns;

  struct alignas(8) Numbers {
    u32 word[2];
  };

  ST_DEVICE static u32 thread() { return ptx::thread_index(); }
  ST_DEVICE static u32 lane() { return thread() % kLanes; }
  ST_DEVICE static i64 column_stride(const Keys& keys) {
    return Shape::kAlignedKeys ? 2 : keys.column_stride;
  }
  static constexpr u32 slab_of(int column) { return column / kSlabColumns * kSliceSlabBytes; }

  /// Whether this lane's piece of the round that starts at `column` lies within `columns`.
  ST_DEVICE static bool has_piece(int column, int columns) {
    return column + kRoundColumns <= columns ||
           column + static_cast<int>(lane()) * kPieceColumns < columns;
  }

  /// This lane's piece of the round that starts at `column`.
  ST_DEVICE u32 own_piece(int column) const {
    return stage_ + (lane() / 8 * kSliceSlabBytes + piece_offset(index(), lane() % 8)) +
           slab_of(column);
  }

  /// Where byte `first + later` of an FP8 row lands: 128 to a slab, on other banks than the next
  /// row's. `first` is a constant, and adding `later` carries nothing.
  ST_DEVICE u32 landed(int first, u32 later) const {
    const u32 byte = (first % kSlabRowBytes + later % kSlabRowBytes) ^ (index() % 2 * 64);
    return stage_ + (later / kSlabRowBytes * kSliceSlabBytes + index() * kSlabRowBytes + byte) +
           first / kSlabRowBytes * kSliceSlabBytes;
  }
  ST_DEVICE u32 scales_at() const { return landed(4 * kSlabRowBytes, (index() & 2) * kPieceBytes); }

  template <class Row, class Scale, int kRounds>
  ST_DEVICE void store_widened(const Numbers (&numbers)[kRounds], const Words4& scales) const {
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int column = round * kRoundColumns;
      const float first = Row::scale(scales, column / Row::kLayout.group);
      const float last = Row::scale(scales, (column + kRoundColumns - 1) / Row::kLayout.group);
      const Words4 piece =
          dequantise<Shape::kType, Scale>(numbers[round].word[0], numbers[round].word[1],
                                          Scale::prepare(lane() < 8 ? first : last));
      if (has_piece(column, Row::kLayout.quantised)) piece_at(own_piece(column)) = piece;
    }
  }

  u32 stage_;
};

/// Starts the copies of a turn once the summers have left its stage, and completes them before the
/// scorers come to it.
template <class Shape, class Block>
class SliceLoader {
 public:
  ST_DEVICE void run(const AttentionParams& params) {
    for (u32 step = 0;; ++step) {
      const u32 flags = Block::await_step(step);
      const bool last = !(flags & (Step::kKeys | Step::kStart));
      const Keys& keys = params.keys[flags & Step::kExtra ? 1 : 0];
      const auto rows = Row::rows_of(keys, Block::entry(step).item);
      const i32* slots = Block::entry(step).rows + Row::index();
      u32 codes[kTileSlices] = {};
      if (flags & Step::kKeys) {
        ST_UNROLL
        for (int i = 0; i < kTileSlices; ++i) codes[i] = rows.locate(slots[i * kSliceKeys]);
      }
      // After the last step, the other roles have still to catch up.
      int turns = flags & Step::kKeys ? kTileSlices : (last ? Block::kStages - 1 : 1);
      ST_NO_UNROLL
      for (; turns > 0; --turns, slots += kSliceKeys) {
        if (flags & Step::kKeys) {
          with_format<Shape>(flags, [&]<KeyFormat kFormat>() {
            Row(started_.stage).template fetch<kFormat>(keys, rows, codes[0], *slots);
          });
        }
        ST_UNROLL
        for (int i = 1; i < kTileSlices; ++i) codes[i - 1] = codes[i];
        end_turn((flags & (Step::kKeys | Step::kExtra)) | (turns == 1 ? kEndsStep : 0));
      }
      if (last) return;
    }
  }

 private:
  using Row = SliceRow<Shape, Block::kLoaders * kWarpThreads / kSliceKeys>;
  using Turn = typename Block::Turn;
  /// The turns whose copies stay in flight while the barrier is passed.
  static constexpr int kInFlight = Block::kStages - 3;
  static constexpr u32 kEndsStep = 8;
  static constexpr int kHistoryBits = 4;
  static_assert(kInFlight > 0 && Block::kStages * kHistoryBits <= 32 && Step::kExtra < kEndsStep);

  ST_DEVICE u32 flags_before(int turns) const { return history_ >> turns * kHistoryBits; }

  ST_DEVICE void end_turn(u32 flags) {
    history_ = history_ << kHistoryBits | flags;
    ptx::commit_copies();
    ptx::wait_for_copy_groups<kInFlight>();
    if (flags_before(kInFlight) & Step::kKeys) {
      with_format<Shape>(flags_before(kInFlight), [&]<KeyFormat kFormat>() {
        if constexpr (kFormat != KeyFormat::kPlain) Row(completed_.stage).template widen<kFormat>();
      });
    }
    started_.advance();
    completed_.advance();
    if (early_turns_ > 0) {
      --early_turns_;
      return;
    }
    Block::pass_turn();
    if (flags_before(Block::kStages - 1) & kEndsStep) Block::queue().release(released_++);
  }

  /// The flags of the turns so far, the last one lowest.
  u32 history_ = 0;
  u32 released_ = 0;
  int early_turns_ = kInFlight + 1;
  Turn started_;
  Turn completed_{.stage = (Block::kStages - kInFlight) * Turn::kStageBytes};
};

}  // namespace sparsetile::mla
