#pragma once

// Quantising to e4m3. A lane has a chunk of eight numbers, and those that share a scale lie in
// neighbouring lanes.

#include "device/fp8_scale.h"
#include "device/ptx/fp8.cuh"
#include "device/ptx/math.cuh"

namespace sparsetile::device {

inline constexpr int kChunkNumbers = 8;

struct alignas(8) Words2 {
  u32 word[2];
};

struct Chunk {
  float value[kChunkNumbers];
};

template <Half kType>
ST_DEVICE Chunk widen_chunk(const Words4 words) {
  Chunk chunk;
  ST_UNROLL
  for (int i = 0; i < kChunkNumbers; ++i) {
    chunk.value[i] = ptx::widen<kType>(static_cast<u16>(words.word[i / 2] >> (i % 2 * 16)));
  }
  return chunk;
}

/// The biased exponent of the scale of this chunk's group. The whole warp calls it.
ST_DEVICE u32 group_exponent(const Chunk& chunk, int group) {
  u32 amax = 0;
  ST_UNROLL
  for (const float value : chunk.value) {
    const u32 magnitude = ptx::float_to_bits(value) & 0x7FFFFFFF;
    amax = magnitude > amax ? magnitude : amax;
  }
  for (int distance = 1; distance * kChunkNumbers < group; distance *= 2) {
    const u32 other = ptx::shuffle_xor(amax, distance);
    amax = other > amax ? other : amax;
  }
  return scale_exponent(amax);
}

ST_DEVICE Words2 quantise(const Chunk& chunk, u32 exponent) {
  const float inverse = ptx::bits_to_float((254 - exponent) << 23);
  Words2 words{};
  ST_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 pair = ptx::pack_e4m3(chunk.value[2 * i] * inverse, chunk.value[2 * i + 1] * inverse);
    words.word[i / 2] |= pair << (i % 2 * 16);
  }
  return words;
}

}  // namespace sparsetile::device
