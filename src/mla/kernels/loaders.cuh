#pragma once

// How one warp brings one chunk of a tile's rows into a buffer, for each format of the cache.
// Absent rows become zeros: their weights are 0, but 0 times stale NaN would not be.

#include "device/dequantise.cuh"
#include "device/ptx/copy.cuh"
#include "mla/kernels/block.cuh"
#include "pages/kernels/formats.h"

namespace sparsetile::mla {

/// The rows of one tile. A single warp issues every copy of a chunk, so each instruction between
/// two copies delays the tile: a lane locates just two rows, and the others get them as 32-bit codes.
template <bool kAligned>
class TileRows {
 public:
  static constexpr u32 kAbsent = ~0U;

  /// Addresses are of each row's `byte`th byte.
  ST_DEVICE TileRows(const Keys& keys, const Step& step, i64 byte)
      : keys_(keys),
        first_((kAligned ? keys.grid.origin : keys.data) + step.item.batch * keys.batch_stride +
               step.item.group * keys.group_stride + byte),
        unit_(keys.grid.unit) {
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const i32 row = step.rows[half * kWarpThreads + lane_index()];
      const RowGrid& grid = keys.grid;
      const u32 units = grid.first + row * grid.row_units + keys.page_size.divide(row) * grid.gap_units;
      own_[half] = row < 0 ? kAbsent : (kAligned ? units : row);
    }
  }

  /// The code of row `first + later`, which lie in the same half of the tile. A whole warp calls it.
  ST_DEVICE u32 code(int first, int later) const {
    return ptx::shuffle(first < kWarpThreads ? own_[0] : own_[1], first % kWarpThreads + later);
  }

  ST_DEVICE const u8* address(u32 code) const {
    if constexpr (kAligned) return ptx::advance(first_, code, unit_);
    if (code == kAbsent) return first_;
    return first_ + code * keys_.row_stride + keys_.page_size.divide(code) * keys_.page_gap;
  }

  /// Starts the copy of 16 bytes to an offset in shared memory.
  ST_DEVICE void fetch(u32 target, const u8* source, bool present) const {
    if constexpr (kAligned) {
      ptx::copy_async(ptx::shared_address(ptx::shared_memory()) + target, source, present);
    } else {
      auto* numbers = reinterpret_cast<u16*>(ptx::shared_memory() + target);
      ST_NO_UNROLL
      for (int half = 0; half < kPieceColumns; half += 4) {
        u16 four[4] = {};
        ST_UNROLL
        for (int i = 0; i < 4; ++i) {
          const u8* bytes = source + (half + i) * keys_.column_stride;
          if (present) four[i] = static_cast<u16>(bytes[0] | bytes[1] << 8);
        }
        ST_UNROLL
        for (int i = 0; i < 4; ++i) numbers[half + i] = four[i];
      }
    }
  }

 private:
  const Keys& keys_;
  const u8* first_;
  u32 unit_;
  u32 own_[2];
};

/// Copies `kColumns` 16-bit numbers of each row, from `byte` on, into slabs. Eight lanes copy a
/// slab's 128 bytes of one row, so the warp works on four rows at a time. `acquire` is called
/// before the first copy.
template <bool kAligned, int kColumns, class Acquire>
ST_DEVICE void fetch_plain_columns(u32 slabs, const Keys& keys, const Step& step, i64 byte, Acquire acquire) {
  constexpr int kRounds = kTileKeys / 4;
  const int piece = lane_index() % 8;
  const int later = lane_index() / 8;
  const i64 column_stride = kAligned ? 2 : keys.column_stride;
  const TileRows<kAligned> rows(keys, step, byte + piece * kPieceColumns * column_stride);
  const u32 first_target = slabs + piece_offset(later, piece);
  const auto fetch_rows = [&](int first, u32 code) {
    const u32 target = (first_target ^ (first % 8 * kPieceBytes)) + first * kSlabRowBytes;
    const u8* source = rows.address(code);
    ST_UNROLL
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      if (column + kSlabColumns > kColumns && column + piece * kPieceColumns >= kColumns) continue;
      rows.fetch(target + column / kSlabColumns * kSlabBytes, source + column * column_stride, code != rows.kAbsent);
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

// A loader fills `buffer`, calling `acquire` first, and makes the thread's arrival on `barrier`.

template <class Shape, int kChunk>
struct PlainLoader {
  template <class Acquire>
  ST_DEVICE static void load(u32 buffer, u32 barrier, const Keys& keys, const Step& step, Acquire acquire) {
    const i64 column_stride = Shape::kAlignedKeys ? 2 : keys.column_stride;
    fetch_plain_columns<Shape::kAlignedKeys, columns_in_chunk(Shape::kHeadDim, kChunk)>(
        buffer, keys, step, kChunk * kChunkColumns * column_stride, acquire);
    if constexpr (Shape::kAlignedKeys) {
      ptx::arrive_after_copies(barrier);
    } else {
      ptx::fence_async_proxy();
      ptx::mbarrier_arrive(barrier);
    }
  }
};

/// Copies a slab's 64 e4m3 numbers of a row into half of that row, and later widens them in place.
/// So the bytes in flight need no registers and no buffer of their own. Four lanes take a row, and
/// the warp works on eight rows at a time.
template <class Shape, int kChunk, KeyFormat kFormat>
class Fp8Loader {
 public:
  template <class Acquire>
  ST_DEVICE static void load(u32 buffer, u32 barrier, const Keys& keys, const Step& step, Acquire acquire) {
    Scales scales[2];
    load_scales(scales[0], keys, step.rows[lane_index()]);
    load_scales(scales[1], keys, step.rows[kWarpThreads + lane_index()]);
    fetch_quantised(buffer, keys, step, acquire);
    if constexpr (kHasTail) {
      fetch_plain_columns<kAligned, kSlabColumns>(buffer + kSlabs * kSlabBytes, keys, step, kLayout.tail_at(), [] {});
    }
    ptx::commit_copies();

    bool simple = true;
    ST_UNROLL
    for (int i = 0; i < 2 * kScales; ++i) simple &= SimpleScale::fits(scales[i % 2][i / 2]);
    if (ptx::ballot(!simple) == 0) {
      widen_rows<SimpleScale>(buffer, scales);
    } else {
      widen_rows<AnyScale>(buffer, scales);
    }
    ptx::wait_for_copies<0>();
    if constexpr (kHasTail && Shape::kType != Half::kBFloat16) convert_tail(buffer);
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(barrier);
  }

 private:
  static constexpr bool kAligned = Shape::kAlignedKeys;
  static constexpr pages::Fp8Format kLayout = kFormat == KeyFormat::kFp8V32 ? pages::kFp8V32 : pages::kFp8V4;
  /// The bfloat16 numbers that end a row.
  static constexpr bool kHasTail = kChunk == kChunks - 1;
  static constexpr int kFirstByte = kChunk * kChunkColumns;
  static constexpr int kSlabs = slabs_in_chunk(kLayout.quantised, kChunk);
  static constexpr int kRowsAtOnce = 8;
  static constexpr int kRounds = kTileKeys / kRowsAtOnce;

  static constexpr int scale_of_slab(int slab) { return (kFirstByte + slab * kSlabColumns) / kLayout.group; }
  static constexpr int kFirstScale = scale_of_slab(0);
  static constexpr int kScales = scale_of_slab(kSlabs - 1) - kFirstScale + 1;
  using Scales = float[kScales];

  ST_DEVICE static Words4& piece_at(u32 offset) {
    return *reinterpret_cast<Words4*>(ptx::shared_memory() + offset);
  }

  /// Where this lane's e4m3 numbers of the first round wait. Scattering a sector's two halves, as
  /// the widened pieces are, would make the copies three times slower.
  ST_DEVICE static u32 quantised_offset() { return lane_index() / 4 * kSlabRowBytes + lane_index() % 8 * kPieceBytes; }

  /// Makes a group of the first half's copies.
  template <class Acquire>
  ST_DEVICE static void fetch_quantised(u32 buffer, const Keys& keys, const Step& step, Acquire acquire) {
    const TileRows<kAligned> rows(keys, step, kFirstByte + lane_index() % 4 * kPieceBytes);
    u32 codes[kRounds];
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) codes[i] = rows.code(i * kRowsAtOnce, lane_index() / 4);
    acquire();
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const u8* source = rows.address(codes[i]);
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        rows.fetch(buffer + quantised_offset() + i * kRowsAtOnce * kSlabRowBytes + slab * kSlabBytes,
                   source + i64{slab} * kSlabColumns, codes[i] != rows.kAbsent);
      }
      if (i == kRounds / 2 - 1) ptx::commit_copies();
    }
  }

  ST_DEVICE static void load_scales(Scales& scales, const Keys& keys, i32 row) {
    constexpr int kWords = kLayout.scale_bytes == 4 ? 4 : 2;
    struct alignas(4 * kWords) AllScales {
      u32 word[kWords];
    } all = {};
    if (row >= 0) {
      const u8* bytes = keys.scales + row * keys.scale_stride + keys.page_size.divide(row) * keys.scale_gap;
      if constexpr (kAligned) {
        all = *reinterpret_cast<const AllScales*>(bytes);
      } else {
        ST_UNROLL
        for (int i = 0; i < kScales * kLayout.scale_bytes; ++i) {
          const int byte = kFirstScale * kLayout.scale_bytes + i;
          all.word[byte / 4] |= u32{bytes[byte]} << (byte % 4 * 8);
        }
      }
    }
    ST_UNROLL
    for (int i = 0; i < kScales; ++i) {
      const int scale = kFirstScale + i;
      if constexpr (kLayout.scale_bytes == 4) {
        scales[i] = ptx::bits_to_float(all.word[scale]);
      } else {
        scales[i] = ue8m0_to_float(static_cast<u8>(all.word[scale / 4] >> (scale % 4 * 8)));
      }
    }
  }

  /// Lane `l` holds the scales of rows `l` and `32 + l`.
  template <class Scale>
  ST_DEVICE static void widen_rows(u32 buffer, const Scales (&scales)[2]) {
    const u32 first_piece = buffer + piece_offset(lane_index() / 4, lane_index() % 4 * 2);
    ptx::wait_for_copies<1>();
    ST_NO_UNROLL
    for (int row = 0; row < kTileKeys; row += kRowsAtOnce) {
      if (row == kTileKeys / 2) ptx::wait_for_copies<0>();
      Words4 quantised[kSlabs];
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        quantised[slab] = piece_at(buffer + quantised_offset() + row * kSlabRowBytes + slab * kSlabBytes);
      }
      Scale own[kScales];
      ST_UNROLL
      for (int i = 0; i < kScales; ++i) {
        const float held = row < kWarpThreads ? scales[0][i] : scales[1][i];
        own[i] = Scale(ptx::shuffle(held, row % kWarpThreads + lane_index() / 4));
      }
      ptx::sync_warp();  // the row's other lanes have read what this one overwrites
      ST_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int slab = i / 2;
        const u32* words = quantised[slab].word + i % 2 * 2;
        piece_at((first_piece ^ (i % 2 * kPieceBytes)) + row * kSlabRowBytes + slab * kSlabBytes) =
            dequantise<Shape::kType>(words[0], words[1], own[scale_of_slab(slab) - kFirstScale]);
      }
    }
  }

  ST_DEVICE static void convert_tail(u32 buffer) {
    ptx::sync_warp();
    ST_NO_UNROLL
    for (int byte = lane_index() * kPieceBytes; byte < kSlabBytes;
         byte += kWarpThreads * kPieceBytes) {
      Words4& piece = piece_at(buffer + kSlabs * kSlabBytes + byte);
      piece = from_bfloat16<Shape::kType>(piece);
    }
  }
};

template <class Shape, int kChunk, KeyFormat kFormat>
struct Loader : Fp8Loader<Shape, kChunk, kFormat> {};

template <class Shape, int kChunk>
struct Loader<Shape, kChunk, KeyFormat::kPlain> : PlainLoader<Shape, kChunk> {};

}  // namespace sparsetile::mla
