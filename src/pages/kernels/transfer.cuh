#pragma once

// Writing and reading pages. A token belongs to 16 or 32 lanes of a warp, each with chunks of
// eight numbers, so the numbers that share a scale lie in 8 or 16 neighbouring lanes.

#include "device/dequantise.cuh"
#include "device/ptx/fp8.cuh"
#include "device/quantise.cuh"
#include "device/view.cuh"
#include "layout/kernels/rows.cuh"
#include "pages/kernels/params.h"

namespace sparsetile::pages {

using device::Chunk;
using device::Half;
using device::Scalar;
using device::widen_chunk;
using device::Words2;
using device::Words4;
using layout::kChunkElements;

/// The most chunks that a lane has of an FP8 token.
inline constexpr int kRounds = 3;
static_assert(kRounds * 32 * kChunkElements >= kFp8V32.width);

template <class T>
ST_DEVICE T load_bytes(const u8* from, bool aligned) {
  if (aligned) return *reinterpret_cast<const T*>(from);
  T value;
  ST_UNROLL
  for (u32 i = 0; i < sizeof(T); ++i) reinterpret_cast<u8*>(&value)[i] = from[i];
  return value;
}

template <class T>
ST_DEVICE void store_bytes(u8* to, const T value, bool aligned) {
  if (aligned) {
    *reinterpret_cast<T*>(to) = value;
    return;
  }
  ST_UNROLL
  for (u32 i = 0; i < sizeof(T); ++i) to[i] = reinterpret_cast<const u8*>(&value)[i];
}

/// A row of the caller's and its place in the pages, for one lane.
struct Token {
  void* row;
  /// Null when the slot is absent.
  u8* stored;
  u8* scales;
  int lane;
  int lanes;
  bool exists;

  /// The first column of this lane's chunk.
  ST_DEVICE int column(int round) const { return (round * lanes + lane) * kChunkElements; }
};

template <int kAxes>
ST_DEVICE Token find_token(const TransferParams& params, const layout::Row<kAxes>& row) {
  Token token{nullptr, nullptr, nullptr, row.lane, row.lanes, row.exists};
  if (!row.exists) return token;
  token.row = params.row_type == Scalar::kFloat32
                  ? static_cast<void*>(layout::row_start<float>(params.rows, row))
                  : layout::row_start<u16>(params.rows, row);
  const i64 slot = params.slot_type == Scalar::kInt64 ? *layout::row_start<i64>(params.slots, row)
                                                      : *layout::row_start<i32>(params.slots, row);
  if (slot < 0 || slot >= params.slot_count) return token;
  u8* page = params.data + slot / params.page_size * params.page_stride;
  token.stored = page + slot % params.page_size * params.row_stride;
  token.scales = page + params.scales_at + slot % params.page_size * params.scale_stride;
  return token;
}

ST_DEVICE Words4 to_bfloat16(const Chunk& chunk) {
  Words4 words;
  ST_UNROLL
  for (int i = 0; i < 4; ++i) {
    words.word[i] = ptx::pack<Half::kBFloat16>(chunk.value[2 * i], chunk.value[2 * i + 1]);
  }
  return words;
}

ST_DEVICE Chunk load_chunk(const TransferParams& params, void* row, int column) {
  if (params.space.chunked && params.row_type != Scalar::kFloat32) {
    const Words4 words = *reinterpret_cast<const Words4*>(static_cast<u16*>(row) + column);
    return params.row_type == Scalar::kFloat16 ? widen_chunk<Half::kFloat16>(words)
                                               : widen_chunk<Half::kBFloat16>(words);
  }
  const device::View<1> view{row, {params.rows.column_stride}, params.row_type};
  Chunk chunk;
  ST_UNROLL
  for (int i = 0; i < kChunkElements; ++i) chunk.value[i] = device::load_float(view, column + i);
  return chunk;
}

ST_DEVICE u8* tail_of(const Fp8Format& format, const Token& token, int column) {
  return token.stored + format.tail_at() + 2 * (column - format.quantised);
}

ST_DEVICE void write_fp8(const TransferParams& params, const Token& token) {
  const Fp8Format& format = params.format;
  // All loads come before any store, and do not wait for the slot.
  Chunk chunks[kRounds]{};
  ST_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int column = token.column(round);
    if (token.exists && column < format.width)
      chunks[round] = load_chunk(params, token.row, column);
  }
  ST_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int column = token.column(round);
    const u32 exponent = group_exponent(chunks[round], format.group);
    if (token.stored == nullptr || column >= format.width) continue;
    if (column >= format.quantised) {
      store_bytes(tail_of(format, token, column), to_bfloat16(chunks[round]), params.aligned);
      continue;
    }
    store_bytes(token.stored + column, quantise(chunks[round], exponent), params.aligned);
    if (column % format.group != 0) continue;
    u8* scale = token.scales + column / format.group * format.scale_bytes;
    if (format.scale_bytes == 1) {
      *scale = static_cast<u8>(exponent);
    } else {
      store_bytes(scale, exponent << 23, params.aligned);
    }
  }
}

ST_DEVICE float load_scale(const TransferParams& params, const Token& token, int column) {
  const u8* scale = token.scales + column / params.format.group * params.format.scale_bytes;
  if (params.format.scale_bytes != 1) return load_bytes<float>(scale, params.aligned);
  return device::ue8m0_to_float(*scale);
}

ST_DEVICE Words4 read_chunk(const TransferParams& params, const Token& token, int column) {
  if (column >= params.format.quantised) {
    return load_bytes<Words4>(tail_of(params.format, token, column), params.aligned);
  }
  const auto codes = load_bytes<Words2>(token.stored + column, params.aligned);
  const float scale = load_scale(params, token, column);
  Words4 halves;
  ST_UNROLL
  for (int i = 0; i < 4; ++i) {
    halves.word[i] = ptx::widen_e4m3(static_cast<u16>(codes.word[i / 2] >> (i % 2 * 16)));
  }
  Chunk chunk = widen_chunk<Half::kFloat16>(halves);
  ST_UNROLL
  for (float& value : chunk.value) value *= scale;
  return to_bfloat16(chunk);
}

ST_DEVICE void read_fp8(const TransferParams& params, const Token& token) {
  Words4 chunks[kRounds]{};
  ST_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int column = token.column(round);
    if (token.stored != nullptr && column < params.format.width) {
      chunks[round] = read_chunk(params, token, column);
    }
  }
  ST_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int column = token.column(round);
    if (!token.exists || column >= params.format.width) continue;
    u16* to = static_cast<u16*>(token.row) + column * params.rows.column_stride;
    if (params.space.chunked) {
      *reinterpret_cast<Words4*>(to) = chunks[round];
      continue;
    }
    ST_UNROLL
    for (int i = 0; i < kChunkElements; ++i) {
      to[i * params.rows.column_stride] =
          static_cast<u16>(chunks[round].word[i / 2] >> (i % 2 * 16));
    }
  }
}

/// Moves `count` units between a row and its plain token. Steps count bytes.
template <bool kWrite, class Unit>
ST_DEVICE void move_units(const Token& token, i64 count, i64 row_step, i64 stored_step) {
  for (i64 i = token.lane; i < count; i += token.lanes) {
    auto* in_row = reinterpret_cast<Unit*>(static_cast<u8*>(token.row) + i * row_step);
    if (token.stored == nullptr) {
      if constexpr (!kWrite) *in_row = Unit{};
      continue;
    }
    auto* stored = reinterpret_cast<Unit*>(token.stored + i * stored_step);
    *(kWrite ? stored : in_row) = *(kWrite ? in_row : stored);
  }
}

template <bool kWrite>
ST_DEVICE void move_plain(const TransferParams& params, const Token& token) {
  if (!token.exists) return;
  const i64 width = params.space.width;
  if (params.space.chunked && params.aligned) {
    move_units<kWrite, Words4>(token, width / kChunkElements, sizeof(Words4), sizeof(Words4));
  } else {
    move_units<kWrite, u16>(token, width, params.rows.column_stride * 2, params.column_stride);
  }
}

template <bool kWrite>
struct TokenMover {
  const TransferParams& params;

  template <int kAxes>
  ST_DEVICE void operator()(const layout::Row<kAxes>& row) const {
    const Token token = find_token(params, row);
    if (params.format.quantised == 0) {
      move_plain<kWrite>(params, token);
    } else if constexpr (kWrite) {
      write_fp8(params, token);
    } else {
      read_fp8(params, token);
    }
  }
};

template <bool kWrite>
ST_DEVICE void transfer(const TransferParams& params) {
  layout::for_each_row(params.space, TokenMover<kWrite>{params});
}

}  // namespace sparsetile::pages
