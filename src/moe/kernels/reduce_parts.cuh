#pragma once

// What every way of summing rows shares: a warp's list of sources, and a lane's sums.

#include "device/ptx/math.cuh"
#include "device/warp.cuh"
#include "moe/kernels/reduce.h"

namespace sparsetile::moe {

using device::Half;
using device::kWarpThreads;
using device::Words4;

inline constexpr int kVectorColumns = 8;

/// The columns of a row that a warp sums at a time.
struct Piece {
  u32 first;
  int columns;
  /// Whether it is among a call's last results, which L2 can keep for their reader.
  bool is_late;
};

ST_DEVICE u64 shuffle_wide(u64 value, int source_lane) {
  const u32 low = ptx::shuffle(static_cast<u32>(value), source_lane);
  const u32 high = ptx::shuffle(static_cast<u32>(value >> 32), source_lane);
  return u64{high} << 32 | low;
}

/// Gives a whole warp a token's present sources in order. Each lane looks up one, so a list of up
/// to 32 is read once for all of the token's pieces.
template <class Policy, bool kHasSteps>
class SourceList {
 public:
  ST_DEVICE SourceList(const Policy& policy, i64 token, int count)
      : policy_(policy), token_(token), count_(count) {}

  /// Begins a pass over the list, and tells whether it has any source.
  ST_DEVICE bool rewind() {
    if (count_ > kWarpThreads) {
      looked_up_ = 0;
    } else {
      left_ = present_;
    }
    return refill();
  }

  /// Whether the sources that were looked up have all been taken.
  ST_DEVICE bool empty() const { return left_ == 0; }

  /// Looks up more if need be, and tells whether the pass has any left.
  ST_DEVICE bool refill() {
    ST_NO_UNROLL
    for (; left_ == 0 && looked_up_ < count_; looked_up_ += kWarpThreads) {
      const int k = looked_up_ + device::lane_index();
      mine_ = k < count_ ? policy_.source(token_, k) : Source{};
      left_ = present_ = ptx::ballot(mine_.row != nullptr);
    }
    return !empty();
  }

  ST_DEVICE Source take() {
    const int lane = ptx::lowest_bit(left_);
    left_ &= left_ - 1;
    Source source;
    source.row =
        reinterpret_cast<const void*>(shuffle_wide(reinterpret_cast<u64>(mine_.row), lane));
    source.weight = ptx::shuffle(mine_.weight, lane);
    if constexpr (kHasSteps) source.step = static_cast<i64>(shuffle_wide(mine_.step, lane));
    return source;
  }

 private:
  const Policy& policy_;
  i64 token_;
  int count_;
  int looked_up_ = 0;
  Source mine_;
  u32 present_ = 0;
  u32 left_ = 0;
};

/// The sums of eight neighbouring columns.
template <Half kType>
struct VectorSum {
  float value[kVectorColumns];

  ST_DEVICE void reset(float start) {
    ST_UNROLL
    for (int i = 0; i < kVectorColumns; ++i) value[i] = start;
  }

  ST_DEVICE void add(float weight, const Words4& columns) {
    ST_UNROLL
    for (int i = 0; i < kVectorColumns; i += 2) {
      const u32 pair = columns.word[i / 2];
      const float high = kType == Half::kBFloat16 ? ptx::bits_to_float(pair & 0xFFFF0000U)
                                                  : ptx::widen<kType>(static_cast<u16>(pair >> 16));
      const float low = kType == Half::kBFloat16 ? ptx::bits_to_float(pair << 16)
                                                 : ptx::widen<kType>(static_cast<u16>(pair));
      value[i] = ptx::fma(weight, low, value[i]);
      value[i + 1] = ptx::fma(weight, high, value[i + 1]);
    }
  }

  ST_DEVICE Words4 rounded() const {
    Words4 columns;
    ST_UNROLL
    for (int i = 0; i < kVectorColumns; i += 2) {
      columns.word[i / 2] = ptx::pack<kType>(value[i], value[i + 1]);
    }
    return columns;
  }
};

}  // namespace sparsetile::moe
