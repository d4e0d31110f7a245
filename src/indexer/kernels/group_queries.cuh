#pragma once

// Brings a warpgroup's queries into shared memory, as the columns of a wgmma. Head `32 * c + i` of
// the group's 128 becomes the `i`th column of lane `c` of each quad.
//
// The scores use relu(x) = x / 2 + |x| / 2. The sum of the first halves over the heads is linear in
// the key: it is the key's product with u, half the weighted sum of the query's heads. Where a
// shape has linear columns, they hold u as four e4m3 terms, each 32 times finer than the last. A
// head then costs one instruction, not two.

#include "device/ptx/fp8.cuh"
#include "device/ptx/mbarrier.cuh"
#include "indexer/kernels/epilogue.cuh"
#include "indexer/kernels/vectors.cuh"

namespace sparsetile::indexer {

inline constexpr int kLaneHeads = kGroupHeads / 4;

template <class Shape>
class QueryLoader {
 public:
  ST_DEVICE QueryLoader(const ScoreParams& params, typename Shape::Storage& storage, int group)
      : params_(params), storage_(storage), group_(group) {}

  /// Loads `rows` queries from `first` on, and gives the weight of each of this thread's columns.
  ST_DEVICE void load(const Place& first, i32 rows, float (&weights)[Shape::kLaneColumns]) const {
    const int head = device::thread_in_group() % Shape::kHeads;
    const int query = device::thread_in_group() / Shape::kHeads;
    const float weight =
        query < rows && head < params_.heads
            ? device::load_float(params_.weights, first.batch, first.query + query, head)
            : 0;
    sync();
    if (params_.q.access == 16) {
      copy_heads<16>(first, rows);
    } else {
      copy_heads<1>(first, rows);
    }
    storage_.weights[group_][device::thread_in_group()] = weight * 0.5F;
    if constexpr (Shape::kLinear) {
      sync();
      add_linear_columns(rows);
    }
    ptx::fence_async_proxy();
    sync();
    ST_UNROLL
    for (int i = 0; i < kLaneHeads; ++i) {
      weights[i] = storage_.weights[group_][quad_lane() * kLaneHeads + i];
    }
    if constexpr (Shape::kLinear) {
      ST_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int term = (2 * quad_lane() + i) % kTerms;
        weights[kLaneHeads + i] =
            power_of_two(first_term_exponent(quad_lane() / 2) - term * kTermBits);
      }
    }
  }

 private:
  static constexpr int kTerms = 4;
  static constexpr int kTermBits = 5;
  static constexpr int kLinearQueries = kLinearColumns / kTerms;

  ST_DEVICE void sync() const { ptx::sync_threads(1 + group_, device::kGroupThreads); }

  ST_DEVICE static int column_of(int head) {
    return head % kLaneHeads / 2 * 8 + head / kLaneHeads * 2 + head % 2;
  }

  ST_DEVICE static float power_of_two(int exponent) {
    return ptx::bits_to_float(static_cast<u32>(exponent + 127) << 23);
  }

  ST_DEVICE static float widen(u8 number) {
    return ptx::widen<device::Half::kFloat16>(static_cast<u16>(ptx::widen_e4m3(number)));
  }

  template <int kAccess>
  ST_DEVICE void copy_heads(const Place& first, i32 rows) const {
    constexpr int kHeadsAtOnce = device::kGroupThreads / 8;
    constexpr int kPasses = kGroupHeads / kHeadsAtOnce;
    const Vectors& q = params_.q;
    const int piece = device::thread_in_group() % 8;
    const int first_head = device::thread_in_group() / 8;
    const i64 origin =
        first.batch * q.strides[0] + first.query * q.strides[1] + first_head * q.strides[2];
    ST_NO_UNROLL
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      device::Words4 pieces[kPasses];
      ST_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int query = pass * kHeadsAtOnce / Shape::kHeads;
        const int ahead = pass * kHeadsAtOnce % Shape::kHeads;
        pieces[pass] = load_piece<kAccess, Shape::kNumberBytes>(
            q, origin + query * q.strides[1] + ahead * q.strides[2],
            slab * device::kSlabRowBytes + piece * device::kPieceBytes,
            query < rows && first_head + ahead < params_.heads);
      }
      ST_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int column = column_of(pass * kHeadsAtOnce + first_head);
        *reinterpret_cast<device::Words4*>(storage_.q[group_][slab] +
                                           device::piece_offset(column, piece)) = pieces[pass];
      }
    }
  }

  /// Each thread looks after one of the 128 numbers of a column.
  ST_DEVICE u8& my_number(int column) const {
    const int place = device::thread_in_group();
    return storage_.q[group_][0][device::piece_offset(column, place / device::kPieceBytes) +
                                 place % device::kPieceBytes];
  }

  ST_DEVICE void add_linear_columns(i32 rows) const {
    float sums[kLinearQueries] = {};
    ST_NO_UNROLL
    for (int lane = 0; lane < rows * Shape::kQueryLanes; ++lane) {
      float sum = 0;
      ST_UNROLL
      for (int i = 0; i < kLaneHeads; ++i) {
        sum = ptx::fma(widen((&my_number(2 * lane + i % 2))[i / 2 * 8 * device::kSlabRowBytes]),
                       storage_.weights[group_][lane * kLaneHeads + i], sum);
      }
      sums[0] += lane < Shape::kQueryLanes ? sum : 0;
      sums[1] += lane < Shape::kQueryLanes ? 0 : sum;
    }
    ST_UNROLL
    for (int query = 0; query < kLinearQueries; ++query) {
      float largest = ptx::abs(sums[query]);
      ST_UNROLL
      for (int mask = 1; mask < device::kWarpThreads; mask *= 2) {
        largest = ptx::max(largest, ptx::shuffle_xor(largest, mask));
      }
      if (device::lane_index() == 0)
        storage_.largest[group_][query][device::warp_in_group()] = largest;
    }
    sync();
    ST_UNROLL
    for (int query = 0; query < kLinearQueries; ++query) {
      float rest = sums[query] * power_of_two(-first_term_exponent(query));
      ST_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        const auto number = static_cast<u8>(ptx::pack_e4m3(rest, 0));
        my_number(kGroupHeads + query * kTerms + term) = number;
        rest = (rest - widen(number)) * (1 << kTermBits);
      }
    }
  }

  /// It puts the largest number of u from 128 to 256, where rounding leaves at most 256 / 32.
  ST_DEVICE int first_term_exponent(int query) const {
    const float* warps = storage_.largest[group_][query];
    const float largest = ptx::max(ptx::max(warps[0], warps[1]), ptx::max(warps[2], warps[3]));
    const int exponent = static_cast<int>(ptx::float_to_bits(largest) >> 23) - 127;
    return most(exponent - 7, -126 + kTerms * kTermBits);
  }

  const ScoreParams& params_;
  typename Shape::Storage& storage_;
  int group_;
};

}  // namespace sparsetile::indexer
