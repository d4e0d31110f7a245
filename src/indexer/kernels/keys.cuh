#pragma once

// The producer of the scoring kernel: one warp fills one stage with keys and their scales.

#include "core/arithmetic.h"
#include "device/pipeline.cuh"
#include "device/ptx/copy.cuh"
#include "device/slab.cuh"
#include "indexer/kernels/rows.cuh"
#include "indexer/kernels/vectors.cuh"

namespace sparsetile::indexer {

struct Slot {
  /// -1 for an absent key.
  i32 page;
  i32 token;
};

/// The keys of one stage, which are `blocks` blocks of one sequence.
template <class Shape>
class StageLoader {
 public:
  ST_DEVICE StageLoader(const ScoreParams& params, i32 sequence, i32 first_block, i32 blocks)
      : keys_(params.keys),
        sequence_(sequence),
        first_(first_block * kBlockKeys),
        count_(blocks * kBlockKeys),
        existing_(least(count_, params.rows.columns - first_)) {}

  /// With the copy engine. A lane looks after runs of keys, each within one box and so one page.
  /// The box of an absent page lies outside the tensor, and comes as zeros. `acquire` waits for
  /// the stage.
  template <class Acquire>
  ST_DEVICE void load_boxes(u8* stage, KeyScale* scales, u32 barrier,
                            const Acquire& acquire) const {
    constexpr int kRoundKeys = kMinBoxRows * device::kWarpThreads;
    constexpr int kRounds = ceil_div(Shape::kStageBlocks * kBlockKeys, kRoundKeys);
    const auto key_in = [](int round) {
      return round * kRoundKeys + device::lane_index() * kMinBoxRows;
    };
    Slot slots[kRounds];
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) slots[round] = slot_of(key_in(round));
    acquire();
    if (device::lane_index() == 0) {
      ptx::mbarrier_expect_bytes(barrier, count_ * Shape::kSlabs * device::kSlabRowBytes);
    }
    KeyScale loaded[kRounds][kMinBoxRows];
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int key = key_in(round);
      if (key < count_ && (key & (keys_.box_rows - 1)) == 0) {
        load_box(ptx::shared_address(stage), key, slots[round], barrier);
      }
      load_scales(loaded[round], slots[round], existing_ - key);
    }
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (key_in(round) >= count_) continue;
      ST_UNROLL
      for (int i = 0; i < kMinBoxRows; ++i) scales[key_in(round) + i] = loaded[round][i];
    }
  }

  /// With plain loads, for any layout. A lane looks up one key of each 32.
  ST_DEVICE void copy_rows(u8* stage, KeyScale* scales) const {
    ST_NO_UNROLL
    for (int first = 0; first < count_; first += device::kWarpThreads) {
      const Slot slot = slot_of(first + device::lane_index());
      KeyScale loaded[1];
      load_scales(loaded, slot, 1);
      ST_NO_UNROLL
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        if (keys_.vectors.access >= 4) {
          copy_slab_rows<4>(stage, first, slab, slot);
        } else {
          copy_slab_rows<1>(stage, first, slab, slot);
        }
      }
      scales[first + device::lane_index()] = loaded[0];
    }
    ptx::fence_async_proxy();
  }

 private:
  ST_DEVICE Slot slot_of(int key) const {
    const i32 column = first_ + key;
    if (key >= existing_) return {-1, 0};
    if (keys_.table.data == nullptr) return {0, column};
    const i64 page = device::load_integer(keys_.table, sequence_, keys_.page_size.divide(column));
    return {static_cast<u64>(page) < static_cast<u64>(keys_.pages) ? static_cast<i32>(page) : -1,
            static_cast<i32>(keys_.page_size.remainder(column))};
  }

  ST_DEVICE static u32 slab_offset(int key, int slab) {
    return (key / kBlockKeys * Shape::kSlabs + slab) * device::kSlabBytes;
  }

  ST_DEVICE void load_box(u32 stage, int key, const Slot& slot, u32 barrier) const {
    const u64 policy = keys_.reused ? ptx::kEvictNormal : ptx::kEvictFirst;
    ST_UNROLL
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      const int column = slab * device::kSlabRowBytes / Shape::kNumberBytes;
      ptx::tensor_load(stage + slab_offset(key, slab) + key % kBlockKeys * device::kSlabRowBytes,
                       keys_.map, {{0, 0, slot.page, slot.token, column}}, barrier, policy);
    }
  }

  /// One slab of the 32 keys from `first` on, whose slots the lanes hold. Eight lanes take a row.
  template <int kAccess>
  ST_DEVICE void copy_slab_rows(u8* stage, int first, int slab, const Slot& mine) const {
    constexpr int kBatch = kAccess == 1 ? 1 : 8;
    const Vectors& vectors = keys_.vectors;
    const int piece = device::lane_index() % 8;
    ST_NO_UNROLL
    for (int row = device::lane_index() / 8; row < device::kWarpThreads; row += 4 * kBatch) {
      device::Words4 pieces[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Slot slot{ptx::shuffle(mine.page, row + 4 * i),
                        ptx::shuffle(mine.token, row + 4 * i)};
        pieces[i] = load_piece<kAccess, Shape::kNumberBytes>(
            vectors, slot.page * vectors.strides[1] + slot.token * vectors.strides[2],
            slab * device::kSlabRowBytes + piece * device::kPieceBytes, slot.page >= 0);
      }
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int key = first + row + 4 * i;
        const u32 offset = slab_offset(key, slab) + device::piece_offset(key % kBlockKeys, piece);
        *reinterpret_cast<device::Words4*>(stage + offset) = pieces[i];
      }
    }
  }

  /// Those of the keys from `slot` on, of which at most `existing` do exist.
  template <int kCount>
  ST_DEVICE void load_scales(KeyScale (&scales)[kCount], const Slot& slot, int existing) const {
    const int present = slot.page < 0 ? 0 : existing;
    const i64 offset = slot.page * keys_.vectors.strides[1] + slot.token * keys_.scale_stride;
    const auto address = [&](int i) { return keys_.scales + (offset + i * keys_.scale_stride); };
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scales[i] = {1, ptx::bits_to_float(i < present ? 0 : kMinusInfinityBits)};
      if (i < present && keys_.scales_are_words) {
        scales[i].scale = *reinterpret_cast<const float*>(address(i));
      }
    }
    if (keys_.scales == nullptr || keys_.scales_are_words) return;
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < present) scales[i].scale = assemble_scale(address(i));
    }
  }

  /// For 16-bit scales, and for float32 ones that are not aligned.
  ST_DEVICE float assemble_scale(const u8* bytes) const {
    const auto low = static_cast<u16>(bytes[0] | bytes[1] << 8);
    if (keys_.scale_type == device::Scalar::kBFloat16) {
      return ptx::widen<device::Half::kBFloat16>(low);
    }
    if (keys_.scale_type == device::Scalar::kFloat16)
      return ptx::widen<device::Half::kFloat16>(low);
    return ptx::bits_to_float(low | bytes[2] << 16 | static_cast<u32>(bytes[3]) << 24);
  }

  const Keys& keys_;
  i32 sequence_;
  i32 first_;
  i32 count_;
  /// Less than `count_` at the end of a row.
  i32 existing_;
};

}  // namespace sparsetile::indexer
