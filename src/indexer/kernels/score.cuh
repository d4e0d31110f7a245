#pragma once

// Index scores. One wgmma multiplies 64 keys (rows) by 128 heads (columns), which are those of one,
// two or four queries. The heads are ordered so that a thread's 32 columns belong to one query:
// ReLU, weights and most of the sum over heads then stay in its registers.
//
// Warpgroup 0 produces: its warp `w` fills stage `w` of a ring with keys and scales. Each other
// warpgroup keeps its own queries in shared memory, and all of them read every stage, so that one
// fills the gaps that another leaves. When a tile has queries for only one of them, as in decode,
// all take those queries and share out the keys instead. A score's arithmetic is the same either
// way.
//
// Each instruction of a consumer was measured to cost the tensor cores a cycle, however the
// warpgroups are staggered. So what counts in the main loop is the number of instructions.
//
// Barriers: a stage is full after its producing warp's arrival and its bytes, and empty after every
// consuming warp's. Named barrier `1 + g` guards the queries of consumer `g`, and the next two
// order the first loads.

#include "device/ptx/wgmma_fp8.cuh"
#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/queries.cuh"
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
  /// The lanes of a quad that share a query.
  static constexpr int kQueryLanes = kHeads / kLaneHeads;
  /// See queries.cuh. With few heads it is common that no product is positive, and only the plain
  /// sum then gives the exact zeros that tie.
  static constexpr bool kLinear = kNumberBytes == 1 && kSlabs == 1 && kQueryLanes > 1;
  static constexpr int kLaneColumns = kLaneHeads + (kLinear ? kLinearColumns / 4 : 0);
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
  // The first four stages would all land at once, with the consumers idle until then. So warps 2
  // and 3 start when warps 0 and 1 have had their first scales.
  bool met = false;
  const auto meet_once = [&] {
    if (!met) ptx::sync_threads(1 + Shape::kGroups + stage % 2, 2 * device::kWarpThreads);
    met = true;
  };
  u32 step = 0;
  for (Tile tile; schedule.next(tile);) {
    for (i32 block = tile.first_block; block < tile.end_block;
         block += Shape::kStageBlocks, ++step) {
      if (KeyRing::stage(step) != stage) continue;
      const StageLoader<Shape> loader(params, storage.table.sequence[tile.row], block,
                                      least(tile.end_block - block, Shape::kStageBlocks));
      const auto acquire = [&] {
        ring.acquire(step);
        if (stage >= 2) meet_once();
      };
      u8* keys = storage.keys[stage][0][0];
      if (params.keys.box_rows > 0) {
        loader.load_boxes(keys, storage.scales[stage], ring.full_barrier(step), acquire);
      } else {
        acquire();
        loader.copy_rows(keys, storage.scales[stage]);
      }
      ring.publish(step);
      meet_once();
    }
  }
  meet_once();
}

/// Makes the compiler keep a value in a register rather than work it out at each use.
template <class T>
ST_DEVICE T keep(T value) {
  return ptx::shuffle_xor(value, 0);
}

/// One consuming warpgroup, with the queries that it has taken from a tile.
template <class Shape>
class Scorer {
 public:
  ST_DEVICE Scorer(const ScoreParams& params, typename Shape::Storage& storage, int group)
      : params_(params),
        storage_(storage),
        group_(group),
        key_(keep(device::fragment_row(Shape::kQueryLanes > 1 ? quad_lane() % 2 : 0))) {}

  /// Takes `rows` rows from `row` on, all of one sequence.
  ST_DEVICE void take(i32 row, i32 rows) {
    const Place first = place_of(params_.rows, row);
    QueryLoader<Shape>(params_, storage_, group_).load(first, rows, weights_);
    const int mine = quad_lane() / Shape::kQueryLanes;
    const bool writes = mine < rows && quad_lane() % Shape::kQueryLanes < 2;
    const Window window =
        writes ? Window{storage_.table.start[row + mine], storage_.table.end[row + mine]}
               : Window{};
    start_ = window.start;
    length_ = keep(window.length());
    scores_ = static_cast<u8*>(params_.scores.view.data) +
              offset_of(params_.scores, {first.batch, first.query + (writes ? mine : 0)}) * 4 +
              i64{start_} * params_.score_stride;
  }

  /// Scores the blocks of a stage that have a bit in `blocks`. The stage starts at `first_block`.
  ST_DEVICE void score(u32 stage, i32 first_block, u32 blocks) const {
    const Keys a(device::uniform(ptx::shared_address(storage_.keys[stage])));
    const Queries b(device::uniform(ptx::shared_address(storage_.q[group_])));
    const bool odd = (key_ & 8) != 0;
    const KeyScale* scales = storage_.scales[0] + keep(stage * kStageKeys + key_);
    const i32 first = keep(first_block * kBlockKeys + key_ - start_);
    const auto write = [&](int ahead, float sum) {
      const KeyScale scale = scales[ahead];
      const float score = ptx::fma(sum, scale.scale, scale.bias);
      if (static_cast<u32>(first + ahead) >= static_cast<u32>(length_)) return;
      *reinterpret_cast<float*>(scores_ + i64{first + ahead} * params_.score_stride) = score;
    };
    ST_UNROLL
    for (int block = 0; block < Shape::kStageBlocks; ++block) {
      if ((blocks >> block & 1) == 0) continue;
      float products[2 * Shape::kLaneColumns];
      multiply(products, a, block, b);
      float sums[2] = {};
      ST_UNROLL
      for (int i = 0; i < 2 * Shape::kLaneColumns; ++i) {
        const int slot = device::column_slot(i);
        sums[i / 2 % 2] = ptx::fma(activate(products[i], slot), weights_[slot], sums[i / 2 % 2]);
      }
      if constexpr (Shape::kQueryLanes == 1) {
        write(block * kBlockKeys, sums[0]);
        write(block * kBlockKeys + 8, sums[1]);
      } else {
        float sum = (odd ? sums[1] : sums[0]) + ptx::shuffle_xor(odd ? sums[0] : sums[1], 1);
        if constexpr (Shape::kQueryLanes == 4) sum += ptx::shuffle_xor(sum, 2);
        write(block * kBlockKeys, sum);
      }
    }
  }

 private:
  static constexpr int kStageKeys = Shape::kStageBlocks * kBlockKeys;
  using Keys = device::Operand<>;
  using Queries = device::Operand<Shape::Storage::kQuerySlabBytes>;

  ST_DEVICE static void multiply(float (&products)[2 * Shape::kLaneColumns], const Keys& a,
                                 int block, const Queries& b) {
    constexpr int kSteps = Shape::kSlabs * device::kSlabSteps;
    ptx::wgmma_fence();
    ST_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const u64 keys = a.columns(block * kSteps + step);
      if constexpr (Shape::kType == device::Scalar::kFloat8E4M3) {
        ptx::wgmma_e4m3(products, keys, b.columns(step), step > 0);
      } else {
        constexpr device::Half kHalf = Shape::kType == device::Scalar::kBFloat16
                                           ? device::Half::kBFloat16
                                           : device::Half::kFloat16;
        ptx::wgmma<kHalf, ptx::Major::kK, ptx::Major::kK>(products, keys, b.columns(step),
                                                          step > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  /// What the halved weight of a thread's column multiplies.
  ST_DEVICE static float activate(float product, int slot) {
    if constexpr (Shape::kLinear) return slot < kLaneHeads ? ptx::abs(product) : product;
    return product + ptx::abs(product);
  }

  const ScoreParams& params_;
  typename Shape::Storage& storage_;
  int group_;
  /// The key of a block whose score this thread writes. Where lanes share a query, even ones take
  /// the upper of their two keys, and odd ones the lower.
  int key_;
  float weights_[Shape::kLaneColumns];
  /// The window of this thread's query, empty if other lanes write its scores, and its first score.
  i32 start_ = 0;
  i32 length_ = 0;
  u8* scores_ = nullptr;
};

template <class Shape>
ST_DEVICE void consume_keys(const ScoreParams& params, typename Shape::Storage& storage,
                            Schedule<Shape::kTileRows> schedule, int group) {
  constexpr u32 kEveryThird = 0b1001;
  static_assert((Shape::kGroups == 1 || Shape::kGroups == 3) && Shape::kStageBlocks <= 4);
  const KeyRing ring(storage.barriers);
  Scorer<Shape> scorer(params, storage, group);
  u32 step = 0;
  for (Tile tile; schedule.next(tile);) {
    const bool shares_keys = Shape::kGroups > 1 && tile.rows <= Shape::kGroupRows;
    const i32 skipped = shares_keys ? 0 : group * Shape::kGroupRows;
    const i32 rows = least(tile.rows - skipped, Shape::kGroupRows);
    if (rows > 0) scorer.take(tile.row + skipped, rows);
    for (i32 first = tile.first_block; first < tile.end_block;
         first += Shape::kStageBlocks, ++step) {
      u32 blocks = (1U << least(tile.end_block - first, Shape::kStageBlocks)) - 1;
      if (shares_keys) blocks &= kEveryThird << (group + 2 * step) % 3;
      ring.wait(step);
      if (rows > 0) scorer.score(KeyRing::stage(step), first, blocks);
      ring.release(step);
    }
  }
}

template <class Shape>
ST_DEVICE void score_keys(const ScoreParams& params) {
  auto& storage = *reinterpret_cast<typename Shape::Storage*>(ptx::shared_memory());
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
