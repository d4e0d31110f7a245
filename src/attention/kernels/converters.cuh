#pragma once

// The converter warps: they widen e4m3 tiles and rotate keys, in place. A lane owns whole rows, so
// no lane waits for another, and the swizzle keeps the lanes in different banks.
//
// In a decoding step they would set the pace. So on Hopper the second consumer, which has no rows
// in such an item, converts its keys for them.

#include "attention/kernels/block.cuh"
#include "device/dequantise.cuh"
#include "mask/kernels/numbers.h"

namespace sparsetile::attn {

/// One row of a tile of keys or values.
template <class Block>
class TileRow {
 public:
  ST_DEVICE TileRow(u32 buffer, int row) : first_(buffer + piece_offset(row, 0)) {}

  /// The `index`th 16 bytes, counted across the slabs.
  ST_DEVICE Words4& piece(u32 index) const {
    constexpr u32 kPitch = Block::kKeys * kSlabRowBytes;
    return *reinterpret_cast<Words4*>(
        Block::at((first_ ^ index % kPieces * kPieceBytes) + index / kPieces * kPitch));
  }

  ST_DEVICE u16& number(u32 column) const {
    return reinterpret_cast<u16*>(&piece(column / kPieceColumns))[column % kPieceColumns];
  }

  /// Each slab is made from half a row of the slab where its numbers landed.
  template <int kSlabs>
  ST_DEVICE void widen(bool negates) const {
    using Landed = Landing<Block::kKeys, kSlabs, true>;
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int first =
          Landed::offset(slab / 2) / Landed::kPitch * kPieces + slab % 2 * kPieces / 2;
      Words4 landed[kPieces / 2];
      ST_UNROLL
      for (int i = 0; i < kPieces / 2; ++i) landed[i] = piece(first + i);
      ST_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const u32* words = landed[i / 2].word + i % 2 * 2;
        piece(slab * kPieces + i) = widened(words[0], words[1], negates);
      }
    }
  }

 private:
  static constexpr int kPieces = kSlabRowBytes / kPieceBytes;

  /// Eight numbers, exactly.
  ST_DEVICE static Words4 widened(u32 low, u32 high, bool negates) {
    if constexpr (Block::kType == Half::kBFloat16) {
      return dequantise<Half::kBFloat16, SimpleScale>(low, high,
                                                      SimpleScale::prepare(negates ? -1 : 1));
    } else {
      const u32 signs = negates ? 0x80808080 : 0;
      const auto pair = [&](u32 word, int shift) {
        return ptx::widen_e4m3(static_cast<u16>((word ^ signs) >> shift));
      };
      return {{pair(low, 0), pair(low, 16), pair(high, 0), pair(high, 16)}};
    }
  }

  u32 first_;
};

/// The rotary embedding of one key.
template <class Block>
class KeyRotor {
 public:
  ST_DEVICE KeyRotor(const Rotation& rotation, const float* frequencies, const Step& step, int key)
      : rotation_(rotation),
        frequencies_(frequencies),
        place_(static_cast<float>(place_of(step.item, step.key + key))) {}

  /// A whole warp calls it at the start of an item.
  ST_DEVICE static void fetch_frequencies(const Rotation& rotation, const Item& item,
                                          float* frequencies) {
    ST_NO_UNROLL
    for (int pair = lane_index(); pair < rotation.pairs; pair += kWarpThreads) {
      frequencies[pair] = *address_of<const float>(rotation.frequencies, item.sequence, pair);
    }
    ptx::sync_warp();
  }

  /// Whole pieces as far as they go, and then a pair at a time.
  ST_DEVICE void rotate(const TileRow<Block>& row) const {
    const int pairs = rotation_.pairs;
    int pair = 0;
    if (rotation_.interleaved) {
      ST_NO_UNROLL
      for (; pair + kPieceWords <= pairs; pair += kPieceWords) {
        rotate_neighbours(row.piece(pair / kPieceWords), pair);
      }
    } else if (pairs % kPieceColumns == 0) {
      ST_NO_UNROLL
      for (; pair < pairs; pair += kPieceColumns) {
        rotate_halves(row.piece(pair / kPieceColumns), row.piece((pair + pairs) / kPieceColumns),
                      pair);
      }
    }
    ST_NO_UNROLL
    for (; pair < pairs; ++pair) {
      u16& x = row.number(rotation_.interleaved ? 2 * pair : pair);
      u16& y = row.number(rotation_.interleaved ? 2 * pair + 1 : pair + pairs);
      const Point point = turned(x, y, frequencies_[pair]);
      const u32 both = ptx::pack<kType>(point.x, point.y);
      x = static_cast<u16>(both);
      y = static_cast<u16>(both >> 16);
    }
  }

 private:
  static constexpr Half kType = Block::kType;
  static constexpr int kPieceWords = kPieceColumns / 2;

  struct Point {
    float x;
    float y;
  };

  template <int kCount>
  struct alignas(16) Frequencies {
    float of[kCount];
  };

  template <int kCount>
  ST_DEVICE Frequencies<kCount> frequencies_from(int pair) const {
    return *reinterpret_cast<const Frequencies<kCount>*>(frequencies_ + pair);
  }

  ST_DEVICE i64 place_of(const Item& item, int key) const {
    if (rotation_.positions.data != nullptr && key >= item.past) {
      return *address_of<const i32>(rotation_.positions, item.first_row + (key - item.past));
    }
    const i32 sinks = *address_of<const i32>(rotation_.places, item.sequence, 0);
    const i64 shift = *address_of<const i32>(rotation_.places, item.sequence, 1);
    return key < sinks ? key : key - shift;
  }

  /// Takes the numbers in the low halves of its arguments.
  ST_DEVICE Point turned(u32 x_bits, u32 y_bits, float frequency) const {
    const float angle = place_ * frequency;
    const float cosine = mask::cosine(angle) * rotation_.factor;
    const float sine = mask::sine(angle) * rotation_.factor;
    const float x = ptx::widen<kType>(static_cast<u16>(x_bits));
    const float y = ptx::widen<kType>(static_cast<u16>(y_bits));
    return {ptx::fma(x, cosine, -y * sine), ptx::fma(x, sine, y * cosine)};
  }

  ST_DEVICE void rotate_neighbours(Words4& piece, int first_pair) const {
    const auto frequencies = frequencies_from<kPieceWords>(first_pair);
    Words4 words = piece;
    ST_UNROLL
    for (int i = 0; i < kPieceWords; ++i) {
      const Point point = turned(words.word[i], words.word[i] >> 16, frequencies.of[i]);
      words.word[i] = ptx::pack<kType>(point.x, point.y);
    }
    piece = words;
  }

  ST_DEVICE void rotate_halves(Words4& x_piece, Words4& y_piece, int first_pair) const {
    const auto frequencies = frequencies_from<kPieceColumns>(first_pair);
    Words4 x = x_piece;
    Words4 y = y_piece;
    ST_UNROLL
    for (int i = 0; i < kPieceWords; ++i) {
      const Point low = turned(x.word[i], y.word[i], frequencies.of[2 * i]);
      const Point high = turned(x.word[i] >> 16, y.word[i] >> 16, frequencies.of[2 * i + 1]);
      x.word[i] = ptx::pack<kType>(low.x, high.x);
      y.word[i] = ptx::pack<kType>(low.y, high.y);
    }
    x_piece = x;
    y_piece = y;
  }

  const Rotation& rotation_;
  const float* frequencies_;
  float place_;
};

/// On the barrier of a converted tile of keys. A converter that has no help arrives for it too.
inline constexpr int kKeyArrivals = kConverters + (kIsHopper ? kGroupWarps : 0);

/// Waits for a tile to land, and has `convert(key)` change each of this thread's rows.
template <class Block, int kWarps, class Ring, class Convert>
ST_DEVICE void convert_tile(const Ring& landed, u32 number, Convert convert) {
  constexpr int kThreads = kWarps * kWarpThreads;
  landed.wait(number);
  ST_NO_UNROLL
  for (int key = ptx::thread_index() % kThreads; key < Block::kKeys; key += kThreads) convert(key);
  if constexpr (kIsHopper) ptx::fence_async_proxy();
}

/// `frequencies` is this warp's own shared memory.
template <class Block, int kWarps>
ST_DEVICE void convert_keys(const AttentionParams& params, u32 number, float* frequencies) {
  const Step& step = Block::entry(number);
  if constexpr (Block::kRotates) {
    if ((step.flags & Step::kFirst) && step.count > 0) {
      KeyRotor<Block>::fetch_frequencies(params.rotation, step.item, frequencies);
    }
  }
  convert_tile<Block, kWarps>(Block::landing_keys(), number, [&](int key) {
    const TileRow<Block> row(Block::key_buffer(number), key);
    if constexpr (Block::kWidens) row.template widen<Block::kDepthSlabs>(step.item.negates_keys);
    if constexpr (Block::kRotates) {
      if (key < step.count) KeyRotor<Block>(params.rotation, frequencies, step, key).rotate(row);
    }
  });
}

template <class Block>
ST_DEVICE void convert_steps(const AttentionParams& params) {
  bool helped = false;
  for (u32 number = 0;; ++number) {
    const u32 flags = Block::await_step(number);
    if (flags & Step::kStop) return;
    if (flags & Step::kFirst) helped = kIsHopper && (flags & Step::kFew);
    if (helped) {
      // A warp that skipped a barrier's phases could not tell them apart later.
      Block::landing_keys().wait(number);
    } else {
      convert_keys<Block, kConverters>(params, number, Block::frequencies());
      for (int i = 1; i < kKeyArrivals / kConverters; ++i) Block::keys().publish(number);
    }
    Block::keys().publish(number);
    if constexpr (Block::kWidens) {
      convert_tile<Block, kConverters>(Block::landing_values(), number, [&](int key) {
        TileRow<Block>(Block::value_buffer(number), key).template widen<Block::kWidthSlabs>(false);
      });
      Block::values().publish(number);
    }
    Block::queue().release(number);
  }
}

/// As Block::pass_item, for the warpgroup that helps. It lets values go a step late, so that it
/// never waits for them with keys to convert.
template <class Block>
ST_DEVICE u32 help_with_item(const AttentionParams& params, u32& step) {
  auto* frequencies = reinterpret_cast<float*>(
      Block::at(Block::staging() + warp_in_group() * kWarpRows * kSlabRowBytes));
  const auto pass = [](const auto& ring, u32 number) {
    ring.wait(number);
    ring.release(number);
  };
  const u32 first = step;
  u32 flags = 0;
  while (!(flags & (Step::kFirst | Step::kStop))) {
    convert_keys<Block, kGroupWarps>(params, step, frequencies);
    Block::keys().publish(step);
    pass(Block::keys(), step);
    if (step != first) pass(Block::values(), step - 1);
    Block::queue().release(step);
    flags = Block::await_step(++step);
  }
  pass(Block::values(), step - 1);
  return flags;
}

}  // namespace sparsetile::attn
