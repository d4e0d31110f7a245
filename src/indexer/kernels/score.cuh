#pragma once

// Index scores. One wgmma multiplies 64 keys (rows) by 128 heads (columns), which are those of one,
// two or four queries. The heads are ordered so that a thread's 32 columns belong to one query:
// ReLU, weights and most of the sum over heads then stay in its registers.
//
// Warpgroup 0 produces: its warp `w` fills stage `w` of a ring with keys and scales. Each other
// warpgroup keeps its own queries in shared memory, and all of them read every stage, so that one
// sums while another multiplies. When a tile has queries for only one of them, as in decode, all
// take those queries and share out the keys instead. A score's arithmetic is the same either way.
//
// Barriers: a stage is full after its producing warp's arrival and its bytes, and empty after every
// consuming warp's. Named barrier `1 + g` guards the queries of consumer `g`.

#include "device/ptx/grid.cuh"
#include "device/ptx/wgmma_fp8.cuh"
#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/schedule.cuh"

namespace sparsetile::indexer {

/// A key takes kKeySlabs times 128 bytes, and a query's heads are padded to kPaddedHeads.
template <device::Scalar kScalar, int kKeySlabs, int kPaddedHeads>
struct ScoreShape {
  using Storage = ScoreStorage<kKeySlabs>;
  static constexpr device::Scalar kType = kScalar;
  static constexpr int kNumberBytes = kType == device::Scalar::kFloat8E4M3 ? 1 : 2;
  static constexpr int kSlabs = kKeySlabs;
  static constexpr int kHeads = kPaddedHeads;
  static constexpr int kGroups = Storage::kGroups;
  static constexpr int kStageBlocks = Storage::kStageBlocks;
  static constexpr int kGroupRows = kGroupHeads / kHeads;
  static constexpr int kTileRows = kGroups * kGroupRows;
};

inline constexpr int kProducerRegisters = 80;
inline constexpr int kConsumerRegisters = 144;

using KeyRing = device::Pipeline<kKeyStages>;

template <class Shape>
ST_DEVICE void produce_keys(const ScoreParams& params, typename Shape::Storage& storage,
                            Schedule<Shape::kTileRows> schedule) {
  static_assert(kKeyStages == device::kGroupWarps);
  const KeyRing ring(storage.barriers);
  const u32 stage = device::warp_index();
  u32 step = 0;
  for (Tile tile; schedule.next(tile);) {
    for (i32 block = tile.first_block; block < tile.end_block;
         block += Shape::kStageBlocks, ++step) {
      if (KeyRing::stage(step) != stage) continue;
      const StageLoader<Shape> loader(params, storage.table.sequence[tile.row], block,
                                      least(tile.end_block - block, Shape::kStageBlocks));
      ring.acquire(step);
      loader.load_keys(storage.keys[stage][0][0], ring.full_barrier(step));
      loader.load_scales(storage.scales[stage]);
      ring.publish(step);
    }
  }
}

/// One consuming warpgroup, with the queries that it has taken from a tile.
template <class Shape>
class Scorer {
 public:
  ST_DEVICE Scorer(const ScoreParams& params, typename Shape::Storage& storage, int group)
      : params_(params), storage_(storage), group_(group) {}

  /// Takes `rows` rows from `row` on, all of one sequence.
  ST_DEVICE void take(i32 row, i32 rows) {
    const Place first = place_of(params_.rows, row);
    const int head = device::thread_in_group() % Shape::kHeads;
    const int query = device::thread_in_group() / Shape::kHeads;
    const float weight =
        query < rows && head < params_.heads
            ? device::load_float(params_.weights, first.batch, first.query + query, head)
            : 0;
    ptx::sync_threads(1 + group_, device::kGroupThreads);
    if (params_.q.access == 16) {
      load_queries<16>(first, rows);
    } else {
      load_queries<1>(first, rows);
    }
    // relu(x) is (x + |x|) / 2, which keeps a NaN and runs at twice the rate of a maximum.
    storage_.weights[group_][device::thread_in_group()] = weight * 0.5F;
    ptx::fence_async_proxy();
    ptx::sync_threads(1 + group_, device::kGroupThreads);

    ST_UNROLL
    for (int i = 0; i < kLaneHeads; ++i) {
      weights_[i] = storage_.weights[group_][quad_lane() * kLaneHeads + i];
    }
    const int mine = quad_lane() / kQueryLanes;
    const bool writes = mine < rows && quad_lane() % kQueryLanes < 2;
    window_ = writes ? Window{storage_.table.start[row + mine], storage_.table.end[row + mine]}
                     : Window{};
    scores_ = static_cast<float*>(params_.scores.view.data) +
              offset_of(params_.scores, {first.batch, first.query + (writes ? mine : 0)});
  }

  /// Scores the 64 keys from `column` on.
  ST_DEVICE void score(u32 keys, const float* scales, i32 column) const {
    float products[2 * kLaneHeads];
    multiply(products, keys);
    const int key = device::fragment_row(kQueryLanes == 1 ? 0 : quad_lane() % 2);
    const float scale = scales[key];
    ptx::wgmma_wait<0>();
    ptx::pin(products);
    const float upper = sum_heads<0>(products);
    const float lower = sum_heads<1>(products);
    if constexpr (kQueryLanes == 1) {
      write(column + key, upper, scale);
      write(column + key + 8, lower, scales[key + 8]);
    } else {
      // Even lanes finish the upper key, and odd lanes the lower.
      const bool odd = quad_lane() % 2 == 1;
      float sum = (odd ? lower : upper) + ptx::shuffle_xor(odd ? upper : lower, 1);
      if constexpr (kQueryLanes == 4) sum += ptx::shuffle_xor(sum, 2);
      write(column + key, sum, scale);
    }
  }

 private:
  static constexpr int kLaneHeads = kGroupHeads / 4;
  static constexpr int kQueryLanes = Shape::kHeads / kLaneHeads;
  static constexpr int kQuerySlabBytes = kGroupHeads * device::kSlabRowBytes;

  ST_DEVICE static int quad_lane() { return device::lane_index() % 4; }

  /// Head `32 * c + i` of the group's 128 becomes the `i`th column of lane `c` of each quad.
  template <int kAccess>
  ST_DEVICE void load_queries(const Place& first, i32 rows) const {
    constexpr int kHeadsAtOnce = device::kGroupThreads / 8;
    constexpr int kPasses = kGroupHeads / kHeadsAtOnce;
    const Vectors& q = params_.q;
    const int piece = device::thread_in_group() % 8;
    const int first_head = device::thread_in_group() / 8;
    ST_NO_UNROLL
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      device::Words4 pieces[kPasses];
      ST_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int query = pass * kHeadsAtOnce / Shape::kHeads;
        const int head = pass * kHeadsAtOnce % Shape::kHeads + first_head;
        const i64 offset =
            first.batch * q.strides[0] + (first.query + query) * q.strides[1] + head * q.strides[2];
        pieces[pass] = load_piece<kAccess, Shape::kNumberBytes>(
            q, offset, slab * device::kSlabRowBytes + piece * device::kPieceBytes,
            query < rows && head < params_.heads);
      }
      ST_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int head = pass * kHeadsAtOnce + first_head;
        const int column = head % kLaneHeads / 2 * 8 + head / kLaneHeads * 2 + head % 2;
        *reinterpret_cast<device::Words4*>(storage_.q[group_][slab] +
                                           device::piece_offset(column, piece)) = pieces[pass];
      }
    }
  }

  ST_DEVICE void multiply(float (&products)[2 * kLaneHeads], u32 keys) const {
    const device::Operand<> a(device::uniform(keys));
    const device::Operand<kQuerySlabBytes> b(
        device::uniform(ptx::shared_address(storage_.q[group_])));
    ptx::wgmma_fence();
    ST_UNROLL
    for (int step = 0; step < Shape::kSlabs * device::kSlabSteps; ++step) {
      if constexpr (Shape::kType == device::Scalar::kFloat8E4M3) {
        ptx::wgmma_e4m3(products, a.columns(step), b.columns(step), step > 0);
      } else {
        constexpr device::Half kHalf = Shape::kType == device::Scalar::kBFloat16
                                           ? device::Half::kBFloat16
                                           : device::Half::kFloat16;
        ptx::wgmma<kHalf, ptx::Major::kK, ptx::Major::kK>(products, a.columns(step),
                                                          b.columns(step), step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  template <int kHalf>
  ST_DEVICE float sum_heads(const float (&products)[2 * kLaneHeads]) const {
    float sums[2] = {};
    ST_UNROLL
    for (int i = 0; i < kLaneHeads; ++i) {
      const float product = products[i / 2 * 4 + 2 * kHalf + i % 2];
      sums[i % 2] = ptx::fma(product + ptx::abs(product), weights_[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  ST_DEVICE void write(i32 column, float sum, float scale) const {
    const float score = ptx::float_to_bits(scale) == kAbsentScale
                            ? ptx::bits_to_float(kMinusInfinityBits)
                            : sum * scale;
    const i64 offset = static_cast<u32>(column) * params_.scores.view.strides[2];
    if (window_.holds(column)) scores_[offset] = score;
  }

  const ScoreParams& params_;
  typename Shape::Storage& storage_;
  int group_;
  float weights_[kLaneHeads];
  /// Of this thread's query; empty if another lane writes its scores.
  Window window_;
  float* scores_ = nullptr;
};

template <class Shape>
ST_DEVICE void consume_keys(const ScoreParams& params, typename Shape::Storage& storage,
                            Schedule<Shape::kTileRows> schedule, int group) {
  const KeyRing ring(storage.barriers);
  Scorer<Shape> scorer(params, storage, group);
  u32 step = 0;
  for (Tile tile; schedule.next(tile);) {
    const bool shares_keys = tile.rows <= Shape::kGroupRows;
    const i32 skipped = shares_keys ? 0 : group * Shape::kGroupRows;
    const i32 rows = least(tile.rows - skipped, Shape::kGroupRows);
    if (rows > 0) scorer.take(tile.row + skipped, rows);
    const i32 end_block = tile.end_block;
    const i32 block_stride = shares_keys ? Shape::kGroups : 1;
    i32 block = rows > 0 ? tile.first_block + (shares_keys ? group : 0) : end_block;
    for (i32 first = tile.first_block; first < end_block; first += Shape::kStageBlocks, ++step) {
      const u32 stage = KeyRing::stage(step);
      ring.wait(step);
      ST_NO_UNROLL
      for (; block < least(first + Shape::kStageBlocks, end_block); block += block_stride) {
        scorer.score(ptx::shared_address(storage.keys[stage][block - first]),
                     storage.scales[stage] + (block - first) * kBlockKeys, block * kBlockKeys);
      }
      ring.release(step);
    }
  }
}

template <class Shape>
ST_DEVICE void score_keys(const ScoreParams& params) {
  auto& storage = *reinterpret_cast<typename Shape::Storage*>(ptx::shared_memory());
  ptx::admit_next_kernel();
  if (ptx::thread_index() == 0) {
    KeyRing(storage.barriers).init(1, Shape::kGroups * device::kGroupWarps);
    for (i32 row = ptx::block_index(); params.meetings != nullptr && row < params.rows.count;
         row += ptx::block_count()) {
      params.meetings[row] = {};
    }
  }
  const Schedule<Shape::kTileRows> schedule(params.rows, storage.table, storage.sums);
  if (device::warp_index() < device::kGroupWarps) {
    if constexpr (Shape::kGroups > 1) ptx::shrink_registers<kProducerRegisters>();
    produce_keys<Shape>(params, storage, schedule);
  } else {
    if constexpr (Shape::kGroups > 1) ptx::grow_registers<kConsumerRegisters>();
    consume_keys<Shape>(params, storage, schedule, ptx::thread_index() / device::kGroupThreads - 1);
  }
}

}  // namespace sparsetile::indexer
