#pragma once

// How one warp brings one chunk of a tile's rows into a buffer, for each format of the cache.

#include "mla/kernels/fp8.cuh"

namespace sparsetile::mla {

/// The rows of one tile. A single warp issues every copy of a chunk, so each instruction between
/// two copies delays the tile: a lane locates just two rows, and the others get their codes.
template <bool kAligned>
class TileRows : public KeyRows<kAligned> {
 public:
  ST_DEVICE TileRows(const Keys& keys, const Step& step, i64 byte)
      : KeyRows<kAligned>(keys, step.item, byte) {
    ST_UNROLL
    for (int half = 0; half < 2; ++half)
      own_[half] = this->locate(step.rows[half * kWarpThreads + lane_index()]);
  }

  /// The code of row `first + later`, which lie in the same half of the tile. A whole warp calls
  /// it.
  ST_DEVICE u32 code(int first, int later) const {
    return ptx::shuffle(first < kWarpThreads ? own_[0] : own_[1], first % kWarpThreads + later);
  }

 private:
  u32 own_[2];
};

/// Starts the copies of a chunk of 16-bit rows. Eight lanes copy a slab's 128 bytes of one row, so
/// the warp works on four rows at a time. `acquire` is called before the first copy.
template <class Shape, int kChunk, class Acquire>
ST_DEVICE void fetch_plain_chunk(u32 slabs, const Keys& keys, const Step& step, Acquire acquire) {
  constexpr bool kAligned = Shape::kAlignedKeys;
  constexpr int kColumns = columns_in_chunk(Shape::kHeadDim, kChunk);
  constexpr int kRounds = kTileKeys / 4;
  const int piece = lane_index() % 8;
  const int later = lane_index() / 8;
  const i64 column_stride = kAligned ? 2 : keys.column_stride;
  const TileRows<kAligned> rows(keys, step,
                                (kChunk * kChunkColumns + piece * kPieceColumns) * column_stride);
  const u32 first_target = slabs + piece_offset(later, piece);
  const auto fetch_rows = [&](int first, u32 code) {
    const u32 target = (first_target ^ (first % 8 * kPieceBytes)) + first * kSlabRowBytes;
    const u8* source = rows.address(code);
    ST_UNROLL
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      if (column + kSlabColumns > kColumns && column + piece * kPieceColumns >= kColumns) continue;
      rows.fetch(target + column / kSlabColumns * kSlabBytes, source + column * column_stride,
                 code != rows.kAbsent);
    }
  };
  if constexpr (kAligned) {
    u32 codes[kRounds];
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) codes[i] = rows.code(4 * i, later);
    acquire();
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) fetch_rows(4 * i, codes[i]);
  } else {
    acquire();
    ST_NO_UNROLL
    for (int i = 0; i < kRounds; ++i) fetch_rows(4 * i, rows.code(4 * i, later));
  }
}

/// Starts the copies of a tile of FP8 rows, laid out as Fp8Tile says. Four lanes copy 64 bytes of
/// one row, so the warp works on eight rows at a time.
template <bool kAligned, class Tile>
class Fp8Fetch {
 public:
  ST_DEVICE Fp8Fetch(const Keys& keys, const Step& step)
      : rows_(keys, step, lane_index() % 4 * kPieceBytes) {
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) codes_[i] = rows_.code(8 * i, lane_index() / 4);
  }

  template <int kChunk>
  ST_DEVICE void chunk(u32 buffer) const {
    constexpr int kSlabs = Tile::slabs_in(kChunk);
    const u32 numbers = buffer + Tile::numbers_at(lane_index() / 4, lane_index() % 4);
    const u32 tail =
        buffer + kSlabs * kSlabBytes + piece_offset(lane_index() / 4, lane_index() % 4);
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const u8* row = rows_.address(codes_[i]);
      const bool present = codes_[i] != rows_.kAbsent;
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        rows_.fetch(numbers + 8 * i * kSlabRowBytes + slab * kSlabBytes,
                    row + (kChunk * kChunkColumns + slab * kSlabColumns), present);
      }
      if constexpr (kChunk == kChunks - 1) {
        ST_UNROLL
        for (int byte = 0; byte < kSlabRowBytes; byte += kSlabRowBytes / 2) {
          rows_.fetch((tail ^ byte) + 8 * i * kSlabRowBytes, row + (Tile::kLayout.tail_at() + byte),
                      present);
        }
      }
    }
  }

  /// A row to a lane.
  ST_DEVICE static void scales(u32 buffer, const Keys& keys, const Step& step) {
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = half * kWarpThreads + lane_index();
      Tile::template fetch_scales<kAligned>(buffer + Tile::scales_at(row), keys, step.rows[row]);
    }
  }

 private:
  static constexpr int kRounds = kTileKeys / 8;

  TileRows<kAligned> rows_;
  u32 codes_[kRounds];
};

}  // namespace sparsetile::mla
