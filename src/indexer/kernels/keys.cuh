#pragma once

// The producer of the scoring kernel: one warp fills one stage with keys and their scales.

#include "device/pipeline.cuh"
#include "device/ptx/copy.cuh"
#include "device/slab.cuh"
#include "indexer/kernels/rows.cuh"
#include "indexer/kernels/vectors.cuh"

namespace sparsetile::indexer {

/// The scale of a key that does not exist. It is a NaN that arithmetic never gives.
inline constexpr u32 kAbsentScale = 0xFFC0AB5E;

/// Lane `l` looks after key `32 * i + l` of the stage, in round `i`.
template <class Shape>
class StageLoader {
 public:
  static constexpr int kRounds = Shape::kStageBlocks * kBlockKeys / device::kWarpThreads;

  /// Looks up the pages, which need not wait for a free stage.
  ST_DEVICE StageLoader(const ScoreParams& params, i32 sequence, i32 first_block, i32 blocks)
      : keys_(params.keys), rounds_(blocks * (kBlockKeys / device::kWarpThreads)) {
    i64 pages[kRounds];
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const i32 column = first_block * kBlockKeys + key_in_stage(i);
      const bool exists = i < rounds_ && column < params.rows.columns;
      pages[i] = exists ? 0 : -1;
      within_[i] = column;
      if (keys_.table.data == nullptr) continue;
      within_[i] = static_cast<i32>(keys_.page_size.remainder(column));
      if (exists) {
        pages[i] = device::load_integer(keys_.table, sequence, keys_.page_size.divide(column));
      }
    }
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      page_[i] = pages[i] >= 0 && pages[i] < keys_.pages ? static_cast<i32>(pages[i]) : -1;
    }
  }

  ST_DEVICE void load_keys(u8* stage, u32 barrier) const {
    if (keys_.box_rows > 0) {
      load_boxes(ptx::shared_address(stage), barrier);
      return;
    }
    if (keys_.vectors.access >= 4) {
      copy_rows<4>(stage);
    } else {
      copy_rows<1>(stage);
    }
    ptx::fence_async_proxy();
  }

  ST_DEVICE void load_scales(float* scales) const {
    u32 bits[kRounds];
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      bits[i] = page_[i] < 0 ? kAbsentScale : ptx::float_to_bits(1);
      if (page_[i] >= 0 && keys_.scales_are_words) {
        bits[i] = *reinterpret_cast<const u32*>(scale_address(i));
      }
    }
    if (keys_.scales != nullptr && !keys_.scales_are_words) {
      ST_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        if (page_[i] >= 0) bits[i] = assemble_scale(scale_address(i));
      }
    }
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) scales[key_in_stage(i)] = ptx::bits_to_float(bits[i]);
  }

 private:
  ST_DEVICE static int key_in_stage(int round) {
    return round * device::kWarpThreads + device::lane_index();
  }

  ST_DEVICE static u32 slab_offset(int key, int slab) {
    return (key / kBlockKeys * Shape::kSlabs + slab) * device::kSlabBytes;
  }

  /// The box of an absent page lies outside the tensor, and comes as zeros.
  ST_DEVICE void load_boxes(u32 stage, u32 barrier) const {
    if (device::lane_index() == 0) {
      ptx::mbarrier_expect_bytes(
          barrier, rounds_ * device::kWarpThreads * Shape::kSlabs * device::kSlabRowBytes);
    }
    const u64 policy = keys_.reused ? ptx::kEvictNormal : ptx::kEvictFirst;
    ST_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int key = key_in_stage(i);
      if (i >= rounds_ || (key & (keys_.box_rows - 1)) != 0) continue;
      ST_UNROLL
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        const int column = slab * device::kSlabRowBytes / Shape::kNumberBytes;
        ptx::tensor_load(stage + slab_offset(key, slab) + key % kBlockKeys * device::kSlabRowBytes,
                         keys_.map, {{0, 0, page_[i], within_[i], column}}, barrier, policy);
      }
    }
  }

  template <int kAccess>
  ST_DEVICE void copy_rows(u8* stage) const {
    ST_NO_UNROLL
    for (int round = 0; round < rounds_; ++round) {
      i32 page = 0;
      i32 within = 0;
      ST_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        page = i == round ? page_[i] : page;
        within = i == round ? within_[i] : within;
      }
      ST_NO_UNROLL
      for (int part = 0; part < 2 * Shape::kSlabs; ++part) {
        copy_half_round<kAccess>(stage, round, part % 2, part / 2, page, within);
      }
    }
  }

  /// Eight lanes take a slab's row.
  template <int kAccess>
  ST_DEVICE void copy_half_round(u8* stage, int round, int half, int slab, i32 my_page,
                                 i32 my_within) const {
    const Vectors& vectors = keys_.vectors;
    const int piece = device::lane_index() % 8;
    const auto owner = [&](int i) { return 16 * half + 4 * i + device::lane_index() / 8; };
    device::Words4 pieces[4];
    ST_UNROLL
    for (int i = 0; i < 4; ++i) {
      const i32 page = ptx::shuffle(my_page, owner(i));
      const i64 offset =
          page * vectors.strides[1] + ptx::shuffle(my_within, owner(i)) * vectors.strides[2];
      pieces[i] = load_piece<kAccess, Shape::kNumberBytes>(
          vectors, offset, slab * device::kSlabRowBytes + piece * device::kPieceBytes, page >= 0);
    }
    ST_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int key = round * device::kWarpThreads + owner(i);
      *reinterpret_cast<device::Words4*>(stage + slab_offset(key, slab) +
                                         device::piece_offset(key % kBlockKeys, piece)) = pieces[i];
    }
  }

  ST_DEVICE const u8* scale_address(int round) const {
    return keys_.scales + page_[round] * keys_.vectors.strides[1] +
           within_[round] * keys_.scale_stride;
  }

  /// For 16-bit scales, and for float32 ones that are not aligned.
  ST_DEVICE u32 assemble_scale(const u8* bytes) const {
    const u32 low = bytes[0] | bytes[1] << 8;
    if (keys_.scale_type == device::Scalar::kBFloat16) return low << 16;
    if (keys_.scale_type == device::Scalar::kFloat16) {
      return ptx::float_to_bits(ptx::widen<device::Half::kFloat16>(static_cast<u16>(low)));
    }
    return low | bytes[2] << 16 | static_cast<u32>(bytes[3]) << 24;
  }

  const Keys& keys_;
  i32 rounds_;
  /// -1 for an absent key.
  i32 page_[kRounds];
  i32 within_[kRounds];
};

}  // namespace sparsetile::indexer
