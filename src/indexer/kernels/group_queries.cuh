#pragma once

// Brings a warpgroup's queries into shared memory, as the columns of a wgmma. Lane `c` of each quad
// gets the `c`th quarter of the heads, in order.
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

template <class Shape>
class QueryLoader {
 public:
  ST_DEVICE QueryLoader(const ScoreParams& params, typename Shape::Storage& storage, int group)
      : params_(params), storage_(storage), group_(group) {}

  /// Loads `rows` queries from `first` on, and gives the weight of each of this thread's columns.
  ST_DEVICE void load(const Place& first, i32 rows, float (&weights)[Shape::kLaneColumns]) const {
    sync();
    // The heads and the weights make one trip to memory. A second would queue behind the keys.
    start_heads(first, rows);
    const int head = device::thread_in_group() % Shape::kHeads;
    const int query = device::thread_in_group() / Shape::kHeads;
    const float weight =
        query < rows && head < params_.heads
            ? device::load_float(params_.weights, first.batch, first.query + query, head)
            : 0;
    storage_.weights[group_][device::thread_in_group()] = weight * 0.5F;
    ptx::wait_for_copies();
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
        const int place = 2 * (Shape::kNarrow ? quad_lane() / 2 : quad_lane()) + i;
        weights[kLaneHeads + i] =
            power_of_two(first_term_exponent(place / kTerms) - place % kTerms * kTermBits);
      }
    }
  }

 private:
  static constexpr int kTerms = 4;
  static constexpr int kTermBits = 5;
  static constexpr int kLinearQueries = Shape::kNarrow ? 1 : kLinearColumns / kTerms;
  static constexpr int kLaneHeads = Shape::kLaneHeads;
  /// The heads that are summed in one chain, at any width.
  static constexpr int kRunHeads = kGroupHeads / 4;
  static constexpr int kQueryRuns = Shape::kHeads / kRunHeads;

  /// In a narrow product the terms go to the odd lanes, which end the chains.
  static constexpr int term_column(int query, int term) {
    return Shape::kColumns + (Shape::kNarrow ? term / 2 * 4 + 2 + term % 2 : query * kTerms + term);
  }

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

  /// With `cp.async` where the layout allows it.
  ST_DEVICE void start_heads(const Place& first, i32 rows) const {
    constexpr int kHeadsAtOnce = device::kGroupThreads / 8;
    constexpr int kPasses = Shape::kColumns / kHeadsAtOnce;
    const Vectors& q = params_.q;
    const int piece = device::thread_in_group() % 8;
    const int first_head = device::thread_in_group() / 8;
    const i64 origin =
        first.batch * q.strides[0] + first.query * q.strides[1] + first_head * q.strides[2];
    const auto copy = [&](int slab, int pass, bool aligned) {
      const int query = pass * kHeadsAtOnce / Shape::kHeads;
      const int ahead = pass * kHeadsAtOnce % Shape::kHeads;
      const i64 offset = origin + query * q.strides[1] + ahead * q.strides[2];
      const int byte = slab * device::kSlabRowBytes + piece * device::kPieceBytes;
      const bool present = query < rows && first_head + ahead < params_.heads && byte < q.bytes;
      u8* target = storage_.q[group_][slab] +
                   device::piece_offset(column_of(pass * kHeadsAtOnce + first_head), piece);
      if (aligned) {
        ptx::copy_async(ptx::shared_address(target), q.data + offset + byte, present);
      } else {
        *reinterpret_cast<device::Words4*>(target) =
            load_piece<1, Shape::kNumberBytes>(q, offset, byte, present);
      }
    };
    ST_NO_UNROLL
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      if (q.access == device::kPieceBytes) {
        ST_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) copy(slab, pass, true);
      } else {
        ST_NO_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) copy(slab, pass, false);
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
    for (int run = 0; run < rows * kQueryRuns; ++run) {
      float sum = 0;
      ST_UNROLL
      for (int i = 0; i < kRunHeads; ++i) {
        const int lane = run * (kRunHeads / kLaneHeads) + i / kLaneHeads;
        const int eights = i % kLaneHeads / 2;
        sum = ptx::fma(widen((&my_number(2 * lane + i % 2))[eights * 8 * device::kSlabRowBytes]),
                       storage_.weights[group_][run * kRunHeads + i], sum);
      }
      sums[0] += run < kQueryRuns ? sum : 0;
      if constexpr (kLinearQueries > 1) sums[1] += run < kQueryRuns ? 0 : sum;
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
        my_number(term_column(query, term)) = number;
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
