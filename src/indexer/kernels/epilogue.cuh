#pragma once

// Turns a warp's products of 16 keys (rows) and some heads (columns) into scores. The heads are
// ordered so that all of a thread's columns belong to one query: ReLU, weights and most of the sum
// over heads then stay in its registers.

#include "device/ptx/copy.cuh"
#include "device/slab.cuh"
#include "indexer/kernels/rows.cuh"

namespace sparsetile::indexer {

ST_DEVICE int quad_lane() { return device::lane_index() % 4; }

/// Makes the compiler keep a value in a register rather than work it out at each use.
template <class T>
ST_DEVICE T keep(T value) {
  return ptx::shuffle_xor(value, 0);
}

/// What both scoring kernels derive from a variant. A query's heads are padded to kPaddedHeads, and
/// a product has kProductHeads columns: those of several queries, or a slice of one.
template <device::Scalar kScalar, int kKeySlabs, int kPaddedHeads, int kProductHeads>
struct ProductShape {
  static constexpr device::Scalar kType = kScalar;
  static constexpr bool kIsFp8 = kType == device::Scalar::kFloat8E4M3;
  /// For 16-bit products, those of widened e4m3 too.
  static constexpr device::Half kHalf =
      kType == device::Scalar::kBFloat16 ? device::Half::kBFloat16 : device::Half::kFloat16;
  static constexpr int kNumberBytes = kIsFp8 ? 1 : 2;
  /// A key takes this many times 128 bytes.
  static constexpr int kSlabs = kKeySlabs;
  static constexpr int kHeads = kPaddedHeads;
  static constexpr int kColumns = kProductHeads;
  static constexpr bool kSliced = kHeads > kColumns;
  static constexpr int kProductRows = kSliced ? 1 : kColumns / kHeads;
  /// Head `kLaneHeads * c + i` of a product is the `i`th column of lane `c` of each quad.
  static constexpr int kLaneHeads = kColumns / 4;
  /// The lanes of a quad that share a query.
  static constexpr int kQueryLanes = 4 / kProductRows;
  static constexpr bool kWritesHalves = false;
};

/// Over one thread's heads, for each of its two keys.
struct LaneSums {
  float upper;
  float lower;
};

template <class Shape>
class Epilogue {
 public:
  /// `first_key` is that of this warp's first product in a stage.
  ST_DEVICE Epilogue(const ScoreParams& params, int first_key)
      : params_(params),
        key_(keep(first_key + device::lane_index() / 4 +
                  (Shape::kQueryLanes > 1 ? quad_lane() % 2 * 8 : 0))) {}

  /// Takes the windows of `rows` rows from `row` on, which lie from `first` on in the call.
  template <class Table>
  ST_DEVICE void take(const Table& table, i32 row, i32 rows, const Place& first) {
    const int mine = quad_lane() / Shape::kQueryLanes;
    const bool writes = mine < rows && quad_lane() % Shape::kQueryLanes < 2;
    const Window window =
        writes ? Window{table.start[row + mine], table.end[row + mine]} : Window{};
    start_ = Shape::kWritesHalves ? 0 : window.start;
    length_ = keep(window.length());
    scores_ = static_cast<u8*>(params_.scores.view.data) +
              offset_of(params_.scores, {first.batch, first.query + (writes ? mine : 0)}) * 4 +
              i64{start_} * params_.score_stride;
  }

  /// Moves to the stage that starts at `first_block`, and whose scales start at `scales[offset]`.
  ST_DEVICE void enter_stage(const KeyScale* scales, u32 offset, i32 first_block) {
    if constexpr (Shape::kWritesHalves) {
      const u32 column = first_block * kBlockKeys + key_;
      const auto pitch = static_cast<u32>(params_.scores.view.strides[1]);
      scales_ = scales + (offset + key_);
      upper_ = ptx::advance(scores_, column, sizeof(u16));
      lower_ = ptx::advance(scores_, column + pitch, sizeof(u16));
    } else {
      scales_ = scales + keep(offset + key_);
      first_ = keep(first_block * kBlockKeys + key_ - start_);
    }
  }

  /// What this thread wrote for an earlier slice of the heads.
  ST_DEVICE float written(int ahead) const { return writes(ahead) ? *address(ahead) : 0; }

  /// Adds the first `slots` columns to `from`. `weights` are halved.
  template <int kSlots>
  ST_DEVICE static LaneSums sum_heads(const float (&products)[2 * kSlots],
                                      const float (&weights)[kSlots], const LaneSums& from = {},
                                      int slots = kSlots) {
    float sums[2] = {from.upper, from.lower};
    ST_UNROLL
    for (int i = 0; i < 2 * slots; ++i) {
      const int slot = device::column_slot(i);
      sums[i / 2 % 2] =
          ptx::fma(activate<kSlots>(products[i], slot), weights[slot], sums[i / 2 % 2]);
    }
    return {sums[0], sums[1]};
  }

  /// Gives the bits of a product twice as wide: each odd lane goes on from the sum of the lane
  /// before it, which then has none.
  template <int kSlots>
  ST_DEVICE static LaneSums sum_heads_in_pairs(const float (&products)[2 * kSlots],
                                               const float (&weights)[kSlots]) {
    const LaneSums own = sum_heads(products, weights, {}, Shape::kLaneHeads);
    const LaneSums both = sum_heads(
        products, weights, {ptx::shuffle_xor(own.upper, 1), ptx::shuffle_xor(own.lower, 1)});
    return quad_lane() % 2 == 1 ? both : LaneSums{};
  }

  /// Writes the scores of the keys that lie `ahead` of the warp's first. `earlier` counts only
  /// where heads are sliced.
  ST_DEVICE void write(const LaneSums& sums, int ahead, float earlier = 0) const {
    if constexpr (Shape::kQueryLanes == 1) {
      write_sum(ahead, sums.upper, earlier);
      write_sum(ahead + 8, sums.lower, earlier);
    } else {
      const bool odd = (key_ & 8) != 0;
      float sum =
          (odd ? sums.lower : sums.upper) + ptx::shuffle_xor(odd ? sums.upper : sums.lower, 1);
      if constexpr (Shape::kQueryLanes == 4) sum += ptx::shuffle_xor(sum, 2);
      write_sum(ahead, sum, earlier);
    }
  }

 private:
  /// What the halved weight of a thread's column multiplies. Slots past the heads are the linear
  /// columns of group_queries.cuh.
  template <int kSlots>
  ST_DEVICE static float activate(float product, int slot) {
    if constexpr (kSlots == Shape::kLaneHeads) return product + ptx::abs(product);
    return slot < Shape::kLaneHeads ? ptx::abs(product) : product;
  }

  ST_DEVICE bool writes(int ahead) const {
    return static_cast<u32>(first_ + ahead) < static_cast<u32>(length_);
  }

  ST_DEVICE float* address(int ahead) const {
    return reinterpret_cast<float*>(scores_ + i64{first_ + ahead} * params_.score_stride);
  }

  /// The scratch is far larger than L2, which is better kept for the keys.
  ST_DEVICE void write_half(const u8* first, int ahead, u32 bits) const {
    ptx::store_hinted(reinterpret_cast<u16*>(const_cast<u8*>(first)) + ahead,
                      static_cast<u16>(bits), ptx::kEvictFirst, length_ != 0);
  }

  ST_DEVICE void write_sum(int ahead, float sum, float earlier) const {
    const KeyScale scale = scales_[ahead];
    const float score =
        ptx::fma(sum, scale.scale, Shape::kSliced ? scale.bias + earlier : scale.bias);
    if constexpr (Shape::kWritesHalves) {
      write_half(upper_, ahead, ptx::float_to_bits(score) >> 16);
      write_half(lower_, ahead, ptx::float_to_bits(score));
    } else if (writes(ahead)) {
      *address(ahead) = score;
    }
  }

  const ScoreParams& params_;
  /// The key of a stage whose score this thread writes first. Where lanes share a query, even ones
  /// take the upper of their two keys, and odd ones the lower.
  int key_;
  /// The window of this thread's query, empty if other lanes write its scores, and its first score.
  i32 start_ = 0;
  i32 length_ = 0;
  u8* scores_ = nullptr;
  /// The scale of `key_` in this stage, and its place in the window.
  const KeyScale* scales_ = nullptr;
  i32 first_ = 0;
  /// Where the halves of its score go.
  const u8* upper_ = nullptr;
  const u8* lower_ = nullptr;
};

}  // namespace sparsetile::indexer
