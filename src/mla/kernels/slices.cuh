#pragma once

// How the portable kernel's four loaders fill the ring. Eight lanes copy one row of each slice, and
// later widen that same row in place if it is FP8, so no warp waits for another in between.

#include "mla/kernels/rows.cuh"

namespace sparsetile::mla {

inline constexpr int kTileSlices = kTileKeys / kSliceKeys;

/// One row of a stage, as one of its eight lanes sees it.
template <class Shape>
class SliceRow {
 public:
  ST_DEVICE explicit SliceRow(u32 stage) : stage_(stage) {}

  ST_DEVICE static int index() { return thread_in_group() / kLanes; }

  template <KeyFormat kFormat>
  ST_DEVICE void fetch(const Keys& keys, const Item& item, i32 slot) const {
    const i64 column_stride = kAligned ? 2 : keys.column_stride;
    const KeyRows<kAligned> rows(keys, item, lane() * kPieceColumns * column_stride);
    const u8* source = rows.address(rows.locate(slot));
    const auto fetch_columns = [&](u32 target, const u8* first, int columns) {
      ST_UNROLL
      for (int column = 0; column < columns; column += kSlabColumns) {
        if (column + kSlabColumns > columns && column + lane() * kPieceColumns >= columns) continue;
        rows.fetch(target + column / kSlabColumns * kSliceSlabBytes, first + column * column_stride,
                   slot >= 0);
      }
    };
    if constexpr (kFormat == KeyFormat::kPlain) {
      fetch_columns(own_piece(0), source, Shape::kHeadDim);
    } else {
      using Row = Fp8Row<kFormat>;
      fetch_columns(landed(0, lane() * kPieceBytes), source, Row::kLayout.quantised / 2);
      fetch_columns(own_piece(kFp8Slabs<Row>), source + Row::kLayout.tail_at(), kSlabColumns);
      if constexpr (Row::kLayout.trailer_bytes == 0) {
        if (lane() == 0) rows.fetch(scales_at(), source + Row::kLayout.quantised, slot >= 0);
      } else {
        if (lane() == 0) Row::template fetch_scales<kAligned>(scales_at(), keys, slot);
      }
    }
  }

  /// A whole warp calls it, once each lane's copies have landed.
  template <KeyFormat kFormat>
  ST_DEVICE void widen() const {
    using Row = Fp8Row<kFormat>;
    ptx::sync_warp();
    const Words4 scales = piece_at(scales_at());
    Numbers numbers[kFp8Slabs<Row>];
    ST_UNROLL
    for (int slab = 0; slab < kFp8Slabs<Row>; ++slab) {
      numbers[slab] = *reinterpret_cast<const Numbers*>(
          ptx::shared_memory() + landed(slab / 2, slab % 2 * kSlabColumns + lane() * 8));
    }
    ptx::sync_warp();  // the row's other lanes have read what this one overwrites
    if (Row::all_simple(scales)) {
      store_widened<Row, SimpleScale>(numbers, scales);
    } else {
      store_widened<Row, AnyScale>(numbers, scales);
    }
    if constexpr (Shape::kType != Half::kBFloat16) {
      Words4& tail = piece_at(own_piece(kFp8Slabs<Row>));
      tail = from_bfloat16<Shape::kType>(tail);
    }
  }

 private:
  static constexpr bool kAligned = Shape::kAlignedKeys;
  static constexpr int kLanes = kSlabRowBytes / kPieceBytes;
  template <class Row>
  static constexpr int kFp8Slabs = Row::kLayout.quantised / kSlabColumns;

  struct alignas(8) Numbers {
    u32 word[2];
  };

  ST_DEVICE static int lane() { return ptx::thread_index() & (kLanes - 1); }

  ST_DEVICE u32 own_piece(int slab) const {
    return stage_ + piece_offset(index(), lane()) + slab * kSliceSlabBytes;
  }

  /// e4m3 numbers land in the row's first four slabs. Neighbouring rows use different banks.
  ST_DEVICE u32 landed(int slab, int byte) const {
    return stage_ + (index() * kSlabRowBytes + (byte ^ (index() % 2 * kSlabRowBytes / 2))) +
           slab * kSliceSlabBytes;
  }
  ST_DEVICE u32 scales_at() const { return landed(4, (index() & 2) * kPieceBytes); }

  template <class Row, class Scale, int kSlabs>
  ST_DEVICE void store_widened(const Numbers (&numbers)[kSlabs], const Words4& scales) const {
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float scale = Row::scale(scales, slab * kSlabColumns / Row::kLayout.group);
      piece_at(own_piece(slab)) = dequantise<Shape::kType, Scale>(
          numbers[slab].word[0], numbers[slab].word[1], Scale::prepare(scale));
    }
  }

  u32 stage_;
};

/// Starts the copies of a turn once the summers have left its stage, and completes them before the
/// scorers come to it.
template <class Shape, class Block>
ST_DEVICE void load_slices(const AttentionParams& params) {
  constexpr int kInFlight = Block::kStages - 3;
  constexpr u32 kRemembered = Step::kKeys | Step::kExtra;
  constexpr int kHistoryBits = 3;
  static_assert(kRemembered >> kHistoryBits == 0 && (kInFlight + 1) * kHistoryBits <= 32);
  u32 history = 0;  // the flags of the turns so far, the last one lowest
  int early_turns = kInFlight + 1;
  typename Block::Turn started;
  typename Block::Turn completed{.stage = (Block::kStages - kInFlight) * started.kStageBytes};
  static_assert(kInFlight > 0);
  for (u32 step = 0;; ++step) {
    const u32 flags = Block::await_step(step);
    const bool last = !(flags & (Step::kKeys | Step::kStart));
    const Keys& keys = params.keys[flags & Step::kExtra ? 1 : 0];
    const Item item = Block::entry(step).item;
    // After the last step, the other roles have still to catch up.
    const int turns = flags & Step::kKeys ? kTileSlices : (last ? Block::kStages - 1 : 1);
    ST_NO_UNROLL
    for (int slice = 0; slice < turns; ++slice) {
      if (flags & Step::kKeys) {
        const i32 slot = Block::entry(step).rows[slice * kSliceKeys + SliceRow<Shape>::index()];
        with_format<Shape>(flags, [&]<KeyFormat kFormat>() {
          SliceRow<Shape>(started.stage).template fetch<kFormat>(keys, item, slot);
        });
      }
      ptx::commit_copies();
      ptx::wait_for_copy_groups<kInFlight>();
      history = history << kHistoryBits | (flags & kRemembered);
      if (const u32 landed = history >> kInFlight * kHistoryBits; landed & Step::kKeys) {
        with_format<Shape>(landed, [&]<KeyFormat kFormat>() {
          if constexpr (kFormat != KeyFormat::kPlain)
            SliceRow<Shape>(completed.stage).template widen<kFormat>();
        });
      }
      started.advance();
      completed.advance();
      if (early_turns == 0) {
        Block::pass_turn();
      } else {
        --early_turns;
      }
    }
    Block::queue().release(step);
    if (last) return;
  }
}

}  // namespace sparsetile::mla
