#pragma once

// Rotates, converts and scatters the heads of tokens. A block takes up to 128 items of one token.
// Its threads first work out the token's phases, one a pair, and share them. An item is two chunks
// of a head that hold whole pairs between them, so a tensor can be rotated in place.

#include "device/ptx/fp8.cuh"
#include "device/view.cuh"
#include "rope/kernels/params.h"

namespace sparsetile::rope {

using device::Half;
using device::Scalar;
using device::Words4;

template <int kWidth>
struct Chunk {
  float value[kWidth];
};

struct alignas(8) Bytes8 {
  u32 word[2];
};

ST_DEVICE float widen(u16 bits, Scalar type) {
  return type == Scalar::kFloat16 ? ptx::widen<Half::kFloat16>(bits)
                                  : ptx::widen<Half::kBFloat16>(bits);
}

ST_DEVICE u32 pack(float low, float high, Scalar type) {
  return type == Scalar::kFloat16 ? ptx::pack<Half::kFloat16>(low, high)
                                  : ptx::pack<Half::kBFloat16>(low, high);
}

/// A head of one token.
struct Head {
  const device::View<3>& view;
  i64 offset;
  float scale;

  template <class T>
  ST_DEVICE T* at(i32 column) const {
    return static_cast<T*>(view.data) + offset + column * view.strides[2];
  }

  ST_DEVICE void load(Chunk<1>& chunk, i32 column) const {
    if (view.type == Scalar::kFloat32) {
      chunk.value[0] = *at<float>(column);
    } else if (view.type == Scalar::kFloat8E4M3) {
      const u32 halves = ptx::widen_e4m3(*at<u8>(column));
      chunk.value[0] = ptx::widen<Half::kFloat16>(static_cast<u16>(halves)) * scale;
    } else {
      chunk.value[0] = widen(*at<u16>(column), view.type);
    }
  }

  ST_DEVICE void store(const Chunk<1>& chunk, i32 column) const {
    if (view.type == Scalar::kFloat32) {
      *at<float>(column) = chunk.value[0];
    } else if (view.type == Scalar::kFloat8E4M3) {
      *at<u8>(column) = static_cast<u8>(ptx::pack_e4m3(chunk.value[0] / scale, 0));
    } else {
      *at<u16>(column) = static_cast<u16>(pack(chunk.value[0], 0, view.type));
    }
  }

  ST_DEVICE void load(Chunk<kWideChunk>& chunk, i32 column) const {
    const Words4 words = *reinterpret_cast<const Words4*>(at<u16>(column));
    ST_UNROLL
    for (int i = 0; i < kWideChunk; ++i) {
      chunk.value[i] = widen(static_cast<u16>(words.word[i / 2] >> (i % 2 * 16)), view.type);
    }
  }

  ST_DEVICE void store(const Chunk<kWideChunk>& chunk, i32 column) const {
    if (view.type == Scalar::kFloat8E4M3) {
      Bytes8 bytes{};
      ST_UNROLL
      for (int i = 0; i < kWideChunk / 2; ++i) {
        const u32 pair = ptx::pack_e4m3(chunk.value[2 * i] / scale, chunk.value[2 * i + 1] / scale);
        bytes.word[i / 2] |= pair << (i % 2 * 16);
      }
      *reinterpret_cast<Bytes8*>(at<u8>(column)) = bytes;
      return;
    }
    Words4 words;
    ST_UNROLL
    for (int i = 0; i < kWideChunk / 2; ++i) {
      words.word[i] = pack(chunk.value[2 * i], chunk.value[2 * i + 1], view.type);
    }
    *reinterpret_cast<Words4*>(at<u16>(column)) = words;
  }
};

ST_DEVICE void turn(float& x, float& y, const Phase phase) {
  const float turned = x * phase.cos - y * phase.sin;
  y = x * phase.sin + y * phase.cos;
  x = turned;
}

/// Every thread of the block calls it. `frequency(pair)` is the token's.
template <int kWidth, class Frequency>
ST_DEVICE void move_item(const Move& move, const Items& items, i32 token, i32 item,
                         const Frequency& frequency) {
  const int which = item < items.ends[0] ? 0 : item < items.ends[1] ? 1 : 2;
  const Part& part = move.parts[which];
  const bool exists = item < items.ends[kParts - 1];
  const i32 in_part = exists ? item - (which == 0 ? 0 : items.ends[which - 1]) : 0;
  const i32 head = items.of_head[which].divide(in_part);
  const i32 first_pair = items.of_head[which].remainder(in_part) * kWidth;
  const Pairing pairing = move.pairing;
  const bool rotates = part.rotates && first_pair < pairing.pairs;
  const bool split = rotates && !pairing.interleaved;
  const i32 first = split ? first_pair : 2 * first_pair;
  const i32 second = first + (split ? pairing.pairs : kWidth);
  const float scale = exists && part.scales != nullptr ? part.scales[head] : 1;
  const auto head_of = [&](const device::View<3>& view, const i32* rows) {
    return Head{view, device::offset_of(view, rows != nullptr ? rows[token] : token, head), scale};
  };

  // The loads are in flight while the phases are worked out.
  Chunk<kWidth> chunks[2]{};
  const Head source = head_of(part.source, part.source_rows);
  const Head target = head_of(part.target, part.target_rows);
  if (exists) source.load(chunks[0], first);
  if (exists && second < part.columns) source.load(chunks[1], second);

  Phase* phases = reinterpret_cast<Shared*>(ptx::shared_memory())->phases;
  ST_NO_UNROLL
  for (i32 pair = ptx::thread_index(); pair < pairing.pairs; pair += kThreads) {
    const Phase phase = phase_at(device::load_integer(move.positions, token), frequency(pair));
    phases[pair] = {phase.cos * pairing.magnitude, phase.sin * pairing.magnitude};
  }
  ptx::sync_block();
  if (!exists) return;

  if (split) {
    ST_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      turn(chunks[0].value[i], chunks[1].value[i], phases[first_pair + i]);
    }
  } else if (rotates) {
    ST_UNROLL
    for (int i = 0; i < 2 * kWidth; i += 2) {
      turn(chunks[i / kWidth].value[i % kWidth], chunks[(i + 1) / kWidth].value[(i + 1) % kWidth],
           phases[first_pair + i / 2]);
    }
  }
  target.store(chunks[0], first);
  if (second < part.columns) target.store(chunks[1], second);
}

/// `unit` counts the blocks of all tokens.
template <class Frequency>
ST_DEVICE void move_unit(const Move& move, const Items& items, i32 unit,
                         const Frequency& frequency) {
  const i32 token = unit / items.blocks;
  const i32 item = unit % items.blocks * kThreads + ptx::thread_index();
  if (items.wide) {
    move_item<kWideChunk>(move, items, token, item, frequency);
  } else {
    move_item<1>(move, items, token, item, frequency);
  }
}

/// One block a unit.
ST_DEVICE void move_tokens(const MoveParams& params) {
  const i32 token = ptx::block_index() / params.items.blocks;
  if (params.move.real_tokens != nullptr && token >= *params.move.real_tokens) return;
  const FrequencyTable& rows = params.frequencies;
  move_unit(params.move, params.items, ptx::block_index(), [&](i32 pair) {
    return rows.table[(rows.stride == 0 ? 0 : rows.sequences[token] * rows.stride) + pair];
  });
}

/// Every thread of the block calls it.
ST_DEVICE i64 length_of_positions(const Move& move, Shared& shared) {
  i64 last = 0;
  for (i32 token = ptx::thread_index(); token < move.tokens; token += kThreads) {
    const i64 position = device::load_integer(move.positions, token);
    last = position > last ? position : last;
  }
  shared.longest[ptx::thread_index()] = last;
  ptx::sync_block();
  for (const i64 position : shared.longest) last = position > last ? position : last;
  return length_after(last);
}

/// Blocks take units in turn, so that each works the frequencies out once.
ST_DEVICE void apply(const ApplyParams& params) {
  auto& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  const Move& move = params.move;
  const Frequencies frequencies(
      params.spectrum, params.length < 0 ? length_of_positions(move, shared) : params.length);
  // A thread reads back only what it wrote.
  frequencies.for_each(ptx::thread_index(), kThreads,
                       [&](i32 pair, u64 frequency) { shared.frequencies[pair] = frequency; });
  const i64 units = i64{move.tokens} * params.items.blocks;
  ST_NO_UNROLL
  for (i64 unit = ptx::block_index(); unit < units; unit += ptx::block_count()) {
    move_unit(move, params.items, static_cast<i32>(unit),
              [&](i32 pair) { return shared.frequencies[pair]; });
    ptx::sync_block();
  }
}

}  // namespace sparsetile::rope
