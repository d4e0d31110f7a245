#pragma once

// How the rows of kv, and an FP8 row's scales, are found and copied into shared memory. Absent rows
// become zeros: their weights are 0, but 0 times stale NaN would not be.

#include "device/dequantise.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/copy_word.cuh"
#include "mla/kernels/steps.cuh"
#include "pages/kernels/formats.h"

namespace sparsetile::mla {

ST_DEVICE Words4& piece_at(u32 offset) {
  return *reinterpret_cast<Words4*>(ptx::shared_memory() + offset);
}

/// The rows of an item's batch and group. A row is named by a 32-bit code, which lanes can share.
template <bool kAligned>
class KeyRows {
 public:
  static constexpr u32 kAbsent = ~0U;

  /// Addresses are of each row's `byte`th byte.
  ST_DEVICE KeyRows(const Keys& keys, const Item& item, i64 byte)
      : keys_(keys),
        first_((kAligned ? keys.grid.origin : keys.data) + item.batch * keys.batch_stride +
               item.group * keys.group_stride + byte),
        unit_(keys.grid.unit) {}

  ST_DEVICE u32 locate(i32 row) const {
    const RowGrid& grid = keys_.grid;
    const u32 units =
        grid.first + row * grid.row_units + keys_.page_size.divide(row) * grid.gap_units;
    return row < 0 ? kAbsent : (kAligned ? units : row);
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
};

template <KeyFormat kFormat>
struct Fp8Row {
  static constexpr pages::Fp8Format kLayout =
      kFormat == KeyFormat::kFp8V32 ? pages::kFp8V32 : pages::kFp8V4;
  static constexpr int kScaleBytes = kLayout.groups() * kLayout.scale_bytes;

  /// Starts the copy of one row's scales to an offset in shared memory.
  template <bool kAligned>
  ST_DEVICE static void fetch_scales(u32 offset, const Keys& keys, i32 slot) {
    const u32 read = slot < 0 ? 0 : slot;
    const u8* source =
        keys.scales + read * keys.scale_stride + keys.page_size.divide(read) * keys.scale_gap;
    u8* target = ptx::shared_memory() + offset;
    if constexpr (!kAligned) {
      ST_NO_UNROLL
      for (int byte = 0; byte < kScaleBytes; ++byte) target[byte] = slot < 0 ? 0 : source[byte];
    } else if constexpr (kScaleBytes == kPieceBytes) {
      ptx::copy_async(ptx::shared_address(target), source, slot >= 0);
    } else {
      ST_UNROLL
      for (int byte = 0; byte < kScaleBytes; byte += 4) {
        ptx::copy_word_async(ptx::shared_address(target) + byte, source + byte, slot >= 0);
      }
    }
  }

  ST_DEVICE static float scale(const Words4& scales, int group) {
    if constexpr (kLayout.scale_bytes == 1) {
      return ue8m0_to_float(static_cast<u8>(scales.word[group / 4] >> (group % 4 * 8)));
    } else {
      return ptx::bits_to_float(scales.word[group]);
    }
  }

  /// Whether SimpleScale serves every lane of the warp.
  ST_DEVICE static bool all_simple(const Words4& scales) {
    // The largest of the scales, with the low bits of them all, fits if each does.
    float largest = 0;
    u32 bits = 0;
    ST_UNROLL
    for (int group = 0; group < kLayout.groups(); ++group) {
      largest = ptx::max(largest, ptx::abs(scale(scales, group)));
      bits |= ptx::float_to_bits(scale(scales, group));
    }
    const float worst = ptx::bits_to_float(ptx::float_to_bits(largest) | (bits & 0xFFFF));
    return ptx::ballot(!SimpleScale::fits(worst)) == 0;
  }
};

}  // namespace sparsetile::mla
