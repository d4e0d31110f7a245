#pragma once

// Index scores on Hopper. One wgmma multiplies 64 keys (rows) by 128 heads (columns), which are
// those of one, two or four queries. The narrow form has 64 columns, for one query.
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
#include "indexer/kernels/group_queries.cuh"
#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/schedule.cuh"

namespace sparsetile::indexer {

template <device::Scalar kScalar, int kKeySlabs, int kPaddedHeads, ScoringForm kForm>
struct HopperShape : ProductShape<kScalar, kKeySlabs, kPaddedHeads,
                                  kForm == ScoringForm::kNarrow ? kPaddedHeads : kGroupHeads> {
  static constexpr bool kNarrow = kForm == ScoringForm::kNarrow;
  static constexpr bool kWritesHalves = kForm == ScoringForm::kHalves;
  using Storage = HopperStorage<kKeySlabs>;
  static constexpr int kGroups = Storage::kGroups;
  static constexpr int kStageBlocks = Storage::kStageBlocks;
  using Tiles = Schedule<kGroups, HopperShape::kProductRows, kHopperLaunchRows>;
  /// See group_queries.cuh. With few heads it is common that no product is positive, and only the
  /// plain sum then gives the exact zeros that tie.
  static constexpr bool kLinear = HopperShape::kIsFp8 && kKeySlabs == 1 && kPaddedHeads > 32;
  static constexpr int kLaneColumns = HopperShape::kLaneHeads + (kLinear ? kLinearColumns / 4 : 0);
  static_assert(!kNarrow || (kLinear && 2 * kPaddedHeads == kGroupHeads));
};

inline constexpr int kProducerRegisters = 80;
inline constexpr int kConsumerRegisters = 144;

using KeyRing = device::Pipeline<kKeyStages>;

template <class Shape>
ST_DEVICE void produce_keys(const ScoreParams& params, typename Shape::Storage& storage,
                            typename Shape::Tiles schedule) {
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
        loader.copy_rows(keys, storage.scales[stage], acquire);
      }
      ring.publish(step);
      meet_once();
    }
  }
  meet_once();
}

/// One consuming warpgroup, with the queries that it has taken from a tile.
template <class Shape>
class Scorer {
 public:
  ST_DEVICE Scorer(const ScoreParams& params, typename Shape::Storage& storage, int group)
      : params_(params),
        storage_(storage),
        group_(group),
        keys_(agreed(ptx::shared_address(storage.keys))),
        queries_(device::uniform(agreed(ptx::shared_address(storage.q[group])))),
        epilogue_(params, device::warp_in_group() * device::kWarpRows) {
    if constexpr (kHoldsSteps) {
      ST_UNROLL
      for (int step = 0; step < kHeldSteps; ++step) {
        const u64 b = queries_.columns(step % device::kSlabSteps);
        held_[step] = {agreed(static_cast<u32>(keys_.columns(0) >> 32), 2 * step),
                       u64{agreed(static_cast<u32>(b >> 32), 2 * step + 1)} << 32 |
                           agreed(static_cast<u32>(b), step)};
      }
    }
  }

  /// Takes `rows` rows from `row` on, all of one sequence.
  ST_DEVICE void take(i32 row, i32 rows) {
    const Place first = place_of(params_.rows, row);
    QueryLoader<Shape>(params_, storage_, group_).load(first, rows, weights_);
    epilogue_.take(storage_.table, row, rows, first);
  }

  /// Scores the blocks of a stage that have a bit in `blocks`. The stage starts at `first_block`.
  ST_DEVICE void score(u32 stage, i32 first_block, u32 blocks) {
    epilogue_.enter_stage(storage_.scales[0], stage * kStageKeys, first_block);
    ST_NO_UNROLL
    for (; blocks != 0; blocks &= blocks - 1) {
      const int block = Shape::kStageBlocks == 1 ? 0 : ptx::lowest_bit(blocks);
      epilogue_.write(sum_block(keys_at(stage, block), 0), block * kBlockKeys);
    }
  }

  /// The same for all its blocks, without a branch between them. Each is written before the next is
  /// multiplied: ptxas drops a wgmma whose sums wait longer.
  ST_DEVICE void score_all(u32 stage, i32 first_block) {
    const Keys keys = keys_at(stage, 0);
    epilogue_.enter_stage(storage_.scales[0], stage * kStageKeys, first_block);
    ST_UNROLL
    for (int block = 0; block < Shape::kStageBlocks; ++block) {
      epilogue_.write(sum_block(keys, block), block * kBlockKeys);
    }
  }

 private:
  static constexpr int kStageKeys = Shape::kStageBlocks * kBlockKeys;
  static constexpr bool kHoldsSteps = Shape::kSlabs == 1;
  /// In `score_all` those of two blocks, so that one's are set while the other's are in use.
  static constexpr int kHeldSteps = (Shape::kNarrow ? 1 : 2) * device::kSlabSteps;
  /// What never changes of a step's two descriptors. A wgmma takes them from four neighbouring
  /// registers, which ptxas fills anew each time if it can see what they hold.
  struct HeldStep {
    u32 keys_high;
    u64 queries;
  };
  using Keys = device::Operand<>;
  using Queries = device::Operand<Shape::Storage::kQuerySlabBytes>;

  ST_DEVICE Keys keys_at(u32 stage, int block) const {
    return keys_.after((stage * Shape::kStageBlocks + block) * Shape::kSlabs * device::kSlabBytes);
  }

  ST_DEVICE LaneSums sum_block(const Keys& keys, int block) const {
    constexpr int kSteps = Shape::kSlabs * device::kSlabSteps;
    float products[2 * Shape::kLaneColumns];
    ptx::wgmma_fence();
    ST_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      u64 a = keys.columns(block * kSteps + step);
      u64 b = queries_.columns(step);
      if constexpr (kHoldsSteps) {
        const HeldStep& held = held_[(block * kSteps + step) % kHeldSteps];
        a = u64{held.keys_high} << 32 | static_cast<u32>(a);
        b = held.queries;
      }
      if constexpr (Shape::kIsFp8) {
        ptx::wgmma_e4m3(products, a, b, step > 0);
      } else {
        ptx::wgmma<Shape::kHalf, ptx::Major::kK, ptx::Major::kK>(products, a, b, step > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);
    if constexpr (Shape::kNarrow) return epilogue_.sum_heads_in_pairs(products, weights_);
    return epilogue_.sum_heads(products, weights_);
  }

  const ScoreParams& params_;
  typename Shape::Storage& storage_;
  int group_;
  Keys keys_;
  Queries queries_;
  HeldStep held_[kHeldSteps];
  Epilogue<Shape> epilogue_;
  float weights_[Shape::kLaneColumns];
};

template <class Shape>
ST_DEVICE void consume_keys(const ScoreParams& params, typename Shape::Storage& storage,
                            typename Shape::Tiles schedule, int group) {
  constexpr u32 kEveryThird = 0b1001;
  static_assert((Shape::kGroups == 1 || Shape::kGroups == 3) && Shape::kStageBlocks <= 4);
  const KeyRing ring = KeyRing(storage.barriers).with_addresses([](u32 at) { return agreed(at); });
  Scorer<Shape> scorer(params, storage, group);
  u32 step = 0;
  for (Tile tile; schedule.next(tile);) {
    const bool shares_keys = Shape::kGroups > 1 && tile.rows <= Shape::kProductRows;
    const i32 skipped = shares_keys ? 0 : group * Shape::kProductRows;
    const i32 rows = least(tile.rows - skipped, Shape::kProductRows);
    if (rows > 0) scorer.take(tile.row + skipped, rows);
    i32 first = tile.first_block;
    if (Shape::kStageBlocks > 1 && !Shape::kNarrow && rows > 0 && !shares_keys) {
      for (; first + Shape::kStageBlocks <= tile.end_block; first += Shape::kStageBlocks, ++step) {
        ring.wait(step);
        scorer.score_all(KeyRing::stage(step), first);
        ring.release(step);
      }
    }
    for (; first < tile.end_block; first += Shape::kStageBlocks, ++step) {
      u32 blocks = (1U << least(tile.end_block - first, Shape::kStageBlocks)) - 1;
      if (shares_keys) blocks &= kEveryThird << (group + 2 * step) % 3;
      ring.wait(step);
      if (rows > 0) scorer.score(KeyRing::stage(step), first, blocks);
      ring.release(step);
    }
  }
}

template <class Shape>
ST_DEVICE void score_on_hopper(const ScoreParams& params) {
  auto& storage = *reinterpret_cast<typename Shape::Storage*>(ptx::shared_memory());
  prefetch_first_keys<Shape, scoring_threads(Shape::kSlabs) / 2>(params);
  start_scoring(params);
  if (ptx::thread_index() == 0) {
    KeyRing(storage.barriers).init(1, Shape::kGroups * device::kGroupWarps);
  }
  const typename Shape::Tiles schedule(params.rows, storage.table, storage.sums);
  if (device::warp_index() < device::kGroupWarps) {
    if constexpr (Shape::kGroups > 1) ptx::shrink_registers<kProducerRegisters>();
    produce_keys<Shape>(params, storage, schedule);
  } else {
    if constexpr (Shape::kGroups > 1) ptx::grow_registers<kConsumerRegisters>();
    consume_keys<Shape>(params, storage, schedule, device::warp_index() / device::kGroupWarps - 1);
  }
}

}  // namespace sparsetile::indexer
