#pragma once

// How one warp brings one chunk of a tile's rows into a buffer, for each format of the cache.
// Absent rows become zeros: their weights are 0, but 0 times stale NaN would not be.

#include "device/dequantise.cuh"
#include "device/ptx/copy.cuh"
#include "mla/kernels/block.cuh"
#include "pages/kernels/formats.h"

namespace sparsetile::mla {

/// A source's rows, from some byte of each on.
template <bool kAligned>
class RowReader {
 public:
  ST_DEVICE RowReader(const Keys& keys, const Item& item, i64 byte)
      : keys_(keys),
        first_(keys.data + item.batch * keys.batch_stride + item.group * keys.group_stride + byte) {
  }

  ST_DEVICE const u8* row(i32 index) const {
    const i64 slot = index;
    const i64 page = static_cast<i32>(keys_.page_size.divide(index));
    if constexpr (kAligned) {
      return first_ + slot * static_cast<i32>(keys_.row_stride) +
             page * static_cast<i32>(keys_.page_gap);
    } else {
      return index < 0 ? first_ : first_ + slot * keys_.row_stride + page * keys_.page_gap;
    }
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
};

/// Copies `kColumns` 16-bit numbers of each row, from `byte` on, into slabs. Eight lanes copy a
/// slab's 128 bytes of one row, so the warp works on four rows at a time.
template <bool kAligned, int kColumns>
ST_DEVICE void fetch_plain_columns(u32 slabs, const Keys& keys, const Step& step, i64 byte) {
  constexpr int kLaneRows = kTileKeys / 4;
  const int piece = lane_index() % 8;
  const int first_row = lane_index() / 8 * kLaneRows;
  const i64 column_stride = kAligned ? 2 : keys.column_stride;
  const RowReader<kAligned> reader(keys, step.item, byte + piece * kPieceColumns * column_stride);
  const u32 first_target = slabs + piece_offset(first_row, piece);
  const auto fetch_row = [&](int row, i32 index) {
    const u32 target = (first_target ^ (row % 8 * kPieceBytes)) + row * kSlabRowBytes;
    const u8* source = reader.row(index);
    ST_UNROLL
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      if (column + kSlabColumns > kColumns && column + piece * kPieceColumns >= kColumns) continue;
      reader.fetch(target + column / kSlabColumns * kSlabBytes, source + column * column_stride,
                   index >= 0);
    }
  };
  if constexpr (kAligned) {
    ST_UNROLL
    for (int row = 0; row < kLaneRows; row += 4) {
      const Words4 four = *reinterpret_cast<const Words4*>(step.rows + first_row + row);
      ST_UNROLL
      for (int i = 0; i < 4; ++i) fetch_row(row + i, static_cast<i32>(four.word[i]));
    }
  } else {
    ST_NO_UNROLL
    for (int row = 0; row < kLaneRows; ++row) fetch_row(row, step.rows[first_row + row]);
  }
}

template <class Shape, int kChunk>
struct PlainLoader {
  /// Whether the buffer is still to be filled by copies in flight when `load` returns.
  static constexpr bool kAsynchronous = Shape::kAlignedKeys;

  template <class Meanwhile>
  ST_DEVICE static void load(u32 buffer, const Keys& keys, const Step& step,
                             Meanwhile /*meanwhile*/) {
    const i64 column_stride = Shape::kAlignedKeys ? 2 : keys.column_stride;
    fetch_plain_columns<Shape::kAlignedKeys, columns_in_chunk(Shape::kHeadDim, kChunk)>(
        buffer, keys, step, kChunk * kChunkColumns * column_stride);
  }

  ST_DEVICE static void prefetch(const Keys& /*keys*/, const Step& /*step*/) {}
};

/// Each lane copies 16 e4m3 numbers to the place of their first eight, and later widens them there.
/// So the bytes in flight need no registers and no buffer of their own. Four lanes take a slab's 64
/// numbers of one row, and the warp works on eight rows at a time.
template <class Shape, int kChunk, KeyFormat kFormat>
class Fp8Loader {
 public:
  static constexpr bool kAsynchronous = false;

  /// Calls `meanwhile` while the copies are in flight.
  template <class Meanwhile>
  ST_DEVICE static void load(u32 buffer, const Keys& keys, const Step& step, Meanwhile meanwhile) {
    const u32 first_piece = buffer + piece_offset(lane_index() / 4, lane_index() % 4 * 2);
    fetch_quantised(first_piece, keys, step);
    if constexpr (kChunk == kChunks - 1) {
      fetch_plain_columns<kAligned, kSlabColumns>(buffer + kSlabs * kSlabBytes, keys, step,
                                                  kTailByte);
    }
    float scales[2][kScales];
    load_scales(scales[0], keys, step.rows[lane_index()]);
    load_scales(scales[1], keys, step.rows[kWarpThreads + lane_index()]);
    meanwhile();

    bool simple = true;
    ST_UNROLL
    for (int i = 0; i < 2 * kScales; ++i) simple &= SimpleScale::fits(scales[i % 2][i / 2]);
    const bool all_simple = ptx::ballot(!simple) == 0;
    ptx::wait_for_copies();
    if (all_simple) {
      widen_rows<SimpleScale>(first_piece, scales);
    } else {
      widen_rows<AnyScale>(first_piece, scales);
    }
    if constexpr (kChunk == kChunks - 1 && Shape::kType == Half::kFloat16) convert_tail(buffer);
  }

  /// Only one tile's copies can be in flight, so the next one's rows are asked into L2.
  ST_DEVICE static void prefetch(const Keys& keys, const Step& step) {
    constexpr int kBytes =
        kChunk == kChunks - 1 ? kTailByte + kSlabRowBytes - kFirstByte : kChunkColumns;
    const RowReader<kAligned> reader(keys, step.item, kFirstByte);
    ST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const i32 row = step.rows[half * kWarpThreads + lane_index()];
      if (row < 0) continue;
      const u8* bytes = reader.row(row);
      ST_UNROLL
      for (int byte = 0; byte < kBytes; byte += 64) ptx::prefetch(bytes + byte);
      if constexpr (kChunk == kChunks - 1) ptx::prefetch(bytes + kBytes - 1);
      if constexpr (kChunk == 0) ptx::prefetch(scales_of(keys, row));
    }
  }

 private:
  static constexpr bool kAligned = Shape::kAlignedKeys;
  static constexpr pages::Fp8Format kLayout =
      kFormat == KeyFormat::kFp8V32 ? pages::kFp8V32 : pages::kFp8V4;
  static constexpr int kTailByte = kLayout.tail_at();
  static constexpr int kFirstByte = kChunk * kChunkColumns;
  static constexpr int kSlabs = slabs_in_chunk(kLayout.quantised, kChunk);
  static constexpr int kRowsAtOnce = 8;

  static constexpr int scale_of_slab(int slab) {
    return (kFirstByte + slab * kSlabColumns) / kLayout.group;
  }
  static constexpr int kFirstScale = scale_of_slab(0);
  static constexpr int kScales = scale_of_slab(kSlabs - 1) - kFirstScale + 1;

  ST_DEVICE static Words4& piece_at(u32 offset) {
    return *reinterpret_cast<Words4*>(ptx::shared_memory() + offset);
  }

  ST_DEVICE static void fetch_quantised(u32 first_piece, const Keys& keys, const Step& step) {
    const RowReader<kAligned> reader(keys, step.item, kFirstByte + lane_index() % 4 * kPieceBytes);
    ST_UNROLL
    for (int row = 0; row < kTileKeys; row += kRowsAtOnce) {
      const i32 index = step.rows[row + lane_index() / 4];
      const u8* source = reader.row(index);
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        reader.fetch(first_piece + row * kSlabRowBytes + slab * kSlabBytes,
                     source + i64{slab} * kSlabColumns, index >= 0);
      }
    }
  }

  ST_DEVICE static const u8* scales_of(const Keys& keys, i32 row) {
    return keys.scales + row * keys.scale_stride + keys.page_size.divide(row) * keys.scale_gap;
  }

  ST_DEVICE static void load_scales(float (&scales)[kScales], const Keys& keys, i32 row) {
    ST_UNROLL
    for (int i = 0; i < kScales; ++i) {
      scales[i] = 0;
      if (row < 0) continue;
      const u8* bytes = scales_of(keys, row) + (kFirstScale + i) * kLayout.scale_bytes;
      if constexpr (kLayout.scale_bytes == 1) {
        scales[i] = ue8m0_to_float(bytes[0]);
      } else if constexpr (kAligned) {
        scales[i] = *reinterpret_cast<const float*>(bytes);
      } else {
        scales[i] =
            ptx::bits_to_float(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | u32{bytes[3]} << 24);
      }
    }
  }

  /// Lane `l` holds the scales of rows `l` and `32 + l`.
  template <class Scale>
  ST_DEVICE static void widen_rows(u32 first_piece, const float (&scales)[2][kScales]) {
    Scale own[kScales];
    ST_NO_UNROLL
    for (int row = 0; row < kTileKeys; row += kRowsAtOnce) {
      const u32 pieces = first_piece + row * kSlabRowBytes;
      Words4 quantised[kSlabs];
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab)
        quantised[slab] = piece_at(pieces + slab * kSlabBytes);
      ST_UNROLL
      for (int i = 0; i < kScales; ++i) {
        const float held = row < kWarpThreads ? scales[0][i] : scales[1][i];
        own[i] = Scale(ptx::shuffle(held, row % kWarpThreads + lane_index() / 4));
      }
      ST_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int slab = i / 2;
        const u32* words = quantised[slab].word + i % 2 * 2;
        piece_at((pieces ^ (i % 2 * kPieceBytes)) + slab * kSlabBytes) =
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
