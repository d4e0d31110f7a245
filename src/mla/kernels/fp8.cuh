#pragma once

// FP8 rows arrive in the buffers that they will fill, and the wideners expand them in place. So the
// bytes in flight need no registers and no buffer of their own.

#include "mla/kernels/block.cuh"
#include "mla/kernels/rows.cuh"

namespace sparsetile::mla {

/// A tile as it arrives. A slab's 64 e4m3 numbers of a row fill one half of that row, and the other
/// half of a widener's first slab holds the row's scales. The bfloat16 slab that follows is in its
/// final form. Copies that scatter a sector's two pieces, as the widened ones lie, are three times
/// slower.
template <KeyFormat kFormat>
struct Fp8Tile : Fp8Row<kFormat> {
  using Fp8Row<kFormat>::kLayout;

  static constexpr int slabs_in(int chunk) { return slabs_in_chunk(kLayout.quantised, chunk); }
  static constexpr int group_of(int chunk, int slab) {
    return (chunk * kChunkColumns + slab * kSlabColumns) / kLayout.group;
  }

  // Neighbouring rows use different banks.
  static constexpr u32 numbers_at(int row, int quarter) {
    return row * kSlabRowBytes + ((row & 1) * 4 + quarter) * kPieceBytes;
  }
  static constexpr u32 scales_at(int row) {
    return numbers_at(row, row >> 1 & 3) ^ (kSlabRowBytes / 2);
  }
};

/// One of `kWarps` warps that share the rows of the chunks from `kFirst` up to, not including,
/// `kEnd`. It takes eight rows at a time, with four lanes a row.
template <class Shape, class Block, int kFirst, int kEnd, int kWarps>
class Widener {
 public:
  /// Waits for a step's chunks to land, and fills their rings.
  ST_DEVICE static void receive(u32 step, u32 flags) {
    if (flags & Step::kKeys) {
      with_format<Shape>(flags, [&]<KeyFormat kFormat>() { receive<kFormat>(step); });
    } else {
      receive<KeyFormat::kPlain>(step);
    }
  }

 private:
  static constexpr Half kType = Shape::kType;
  static constexpr int kRoundBytes = 8 * kSlabRowBytes;
  static constexpr int kRows = kTileKeys / kWarps;
  static constexpr int kRounds = kRows / 8;

  ST_DEVICE static u32 first_row(u32 thread) { return thread / kWarpThreads % kWarps * kRows; }

  template <KeyFormat kFormat>
  ST_DEVICE static void receive(u32 step) {
    if constexpr (kFormat == KeyFormat::kPlain) {
      for_chunks<kFirst, kEnd>([&]<int kChunk>() {
        Block::template landing<kChunk>().wait(step);
        Block::template ring<kChunk>().publish(step);
      });
    } else {
      using Tile = Fp8Tile<kFormat>;
      const u32 thread = thread_in_group();
      Block::template landing<kFirst>().wait(step);
      const Words4 scales = piece_at(Block::template buffer<kFirst>(step) +
                                     Tile::scales_at(first_row(thread) + thread % kRows));
      if (Tile::all_simple(scales)) {
        for_chunks<kFirst, kEnd>(
            [&]<int kChunk>() { widen<Tile, kChunk, SimpleScale>(step, thread, scales); });
      } else {
        for_chunks<kFirst, kEnd>(
            [&]<int kChunk>() { widen<Tile, kChunk, AnyScale>(step, thread, scales); });
      }
    }
  }

  /// Lane `l` holds the scales of the warp's row `l`.
  template <class Tile, int kChunk, class Scale>
  ST_DEVICE static void widen(u32 step, u32 thread, const Words4& row_scales) {
    constexpr int kSlabs = Tile::slabs_in(kChunk);
    const u32 rows = Block::template buffer<kChunk>(step) + first_row(thread) * kSlabRowBytes;
    const u32 first_numbers = rows + Tile::numbers_at(thread / 4 % 8, thread % 4);
    const u32 first_piece = rows + piece_offset(thread / 4 % 8, thread % 4 * 2);
    u32 factors[kSlabs];
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab)
      factors[slab] = Scale::prepare(Tile::scale(row_scales, Tile::group_of(kChunk, slab)));
    if constexpr (kChunk > kFirst) Block::template landing<kChunk>().wait(step);
    Words4 numbers[kSlabs];
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab)
      numbers[slab] = piece_at(first_numbers + slab * kSlabBytes);

    ST_NO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      u32 factor[kSlabs];
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const bool repeats =
            slab > 0 && Tile::group_of(kChunk, slab) == Tile::group_of(kChunk, slab - 1);
        factor[slab] =
            repeats ? factor[slab - 1] : ptx::shuffle(factors[slab], 8 * round + thread / 4 % 8);
      }
      ptx::sync_warp();  // a row's other lanes have read what this one overwrites
      ST_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const u32 offset = round * kRoundBytes + slab * kSlabBytes;
        const u32* words = numbers[slab].word;
        const Words4 low = dequantise<kType, Scale>(words[0], words[1], factor[slab]);
        const Words4 high = dequantise<kType, Scale>(words[2], words[3], factor[slab]);
        // With one warp on its scheduler, nothing else would hide this load.
        if (round + 1 < kRounds) numbers[slab] = piece_at(first_numbers + offset + kRoundBytes);
        piece_at(first_piece + offset) = low;
        piece_at((first_piece ^ kPieceBytes) + offset) = high;
      }
    }
    if constexpr (kChunk == kChunks - 1 && kType != Half::kBFloat16)
      convert_tail(rows + kSlabs * kSlabBytes);
    ptx::fence_async_proxy();
    Block::template ring<kChunk>().publish(step);
  }

  ST_DEVICE static void convert_tail(u32 rows) {
    ST_NO_UNROLL
    for (int byte = lane_index() * kPieceBytes; byte < kRounds * kRoundBytes;
         byte += kWarpThreads * kPieceBytes) {
      piece_at(rows + byte) = from_bfloat16<kType>(piece_at(rows + byte));
    }
  }
};

/// The loop of the two warps that do nothing but widen.
template <class Shape, class Block>
ST_DEVICE void widen_steps() {
  for (u32 step = 0;; ++step) {
    const u32 flags = Block::await_step(step);
    Block::queue().release(step);
    Widener<Shape, Block, 0, kSummersChunk, kWideners>::receive(step, flags);
    if (!(flags & (Step::kKeys | Step::kStart))) return;
  }
}

template <class Shape, class Block>
using SummerWidener = Widener<Shape, Block, kSummersChunk, kChunks, kGroupWarps>;

}  // namespace sparsetile::mla
