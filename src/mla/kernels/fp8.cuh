#pragma once

// FP8 rows arrive in the buffers that they will fill, and the wideners expand them in place. So the
// bytes in flight need no registers and no buffer of their own.

#include "mla/kernels/block.cuh"
#include "mla/kernels/rows.cuh"

namespace sparsetile::mla {

/// A tile as it arrives. A slab's 64 e4m3 numbers of a row fill one half of that row, and the other
/// half of the first slab holds the row's scales. The bfloat16 slab that follows is in its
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

/// One of the four warps that widen. It has 16 rows of each tile, with two lanes a row.
template <class Shape, class Block>
class Widener {
 public:
  ST_DEVICE static void run() {
    for (u32 step = 0;; ++step) {
      const u32 flags = Block::await_step(step);
      Block::queue().release(step);
      if (flags & Step::kKeys) {
        with_format<Shape>(flags, [&]<KeyFormat kFormat>() { receive<kFormat>(step); });
      } else {
        receive<KeyFormat::kPlain>(step);
        if (!(flags & Step::kStart)) return;
      }
    }
  }

 private:
  static constexpr Half kType = Shape::kType;
  static constexpr int kWarpBytes = kWarpRows * kSlabRowBytes;

  // Dealt so that eight neighbouring lanes use different banks, when they read and when they write.
  ST_DEVICE static u32 row() {
    const u32 thread = thread_in_group();
    return (thread >> 1 & ~6U) | (thread & 4) | (thread >> 2 & 2);
  }
  /// The first of a lane's two quarters of a slab's row.
  ST_DEVICE static u32 quarter() { return lane_index() % 2 * 2 + lane_index() / 4 % 2; }

  /// Waits for a step's chunks to land, and fills their rings.
  template <KeyFormat kFormat>
  ST_DEVICE static void receive(u32 step) {
    if constexpr (kFormat == KeyFormat::kPlain) {
      for_chunks([&]<int kChunk>() {
        Block::template landing<kChunk>().wait(step);
        Block::template ring<kChunk>().publish(step);
      });
    } else {
      using Tile = Fp8Tile<kFormat>;
      Block::template landing<0>().wait(step);
      const Words4 scales = piece_at(Block::template buffer<0>(step) + Tile::scales_at(row()));
      if (Tile::all_simple(scales)) {
        for_chunks([&]<int kChunk>() { widen<Tile, kChunk, SimpleScale>(step, scales); });
      } else {
        for_chunks([&]<int kChunk>() { widen<Tile, kChunk, AnyScale>(step, scales); });
      }
    }
  }

  template <class Tile, int kChunk, class Scale>
  ST_DEVICE static void widen(u32 step, const Words4& scales) {
    constexpr int kSlabs = Tile::slabs_in(kChunk);
    const u32 buffer = Block::template buffer<kChunk>(step);
    const u32 first_numbers = buffer + Tile::numbers_at(row(), quarter());
    const u32 first_piece = buffer + piece_offset(row(), quarter() * 2);
    if constexpr (kChunk > 0) Block::template landing<kChunk>().wait(step);
    Words4 numbers[2] = {piece_at(first_numbers), piece_at(first_numbers ^ kPieceBytes)};
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const u32 factor = Scale::prepare(Tile::scale(scales, Tile::group_of(kChunk, slab)));
      ptx::sync_warp();  // a row's other lane has read what this one overwrites
      ST_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Words4 words = numbers[i];
        const auto store = [&](int half) {
          piece_at((first_piece ^ (2 * i + half) * kPieceBytes) + slab * kSlabBytes) =
              dequantise<kType, Scale>(words.word[2 * half], words.word[2 * half + 1], factor);
        };
        store(0);
        store(1);
        // With one such warp on its scheduler, nothing else would hide this load.
        if (slab + 1 < kSlabs)
          numbers[i] = piece_at((first_numbers ^ i * kPieceBytes) + (slab + 1) * kSlabBytes);
      }
    }
    if constexpr (kChunk == kChunks - 1 && kType != Half::kBFloat16)
      convert_tail(buffer + kSlabs * kSlabBytes + warp_in_group() * kWarpBytes);
    ptx::fence_async_proxy();
    Block::template ring<kChunk>().publish(step);
  }

  ST_DEVICE static void convert_tail(u32 rows) {
    ST_NO_UNROLL
    for (int byte = lane_index() * kPieceBytes; byte < kWarpBytes;
         byte += kWarpThreads * kPieceBytes) {
      piece_at(rows + byte) = from_bfloat16<kType>(piece_at(rows + byte));
    }
  }
};

}  // namespace sparsetile::mla
