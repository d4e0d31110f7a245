#pragma once

// Index scores on every card but Hopper. Each of eight warps keeps up to 64 heads in its registers,
// and multiplies them by 16 keys at a time. All warps fill a ring of stages with `cp.async`, and
// meet at one barrier a stage. When a tile has queries for only a few warps, as in decode, several
// take the same queries and share out the keys.
//
// A query with more heads than a warp holds is scored a slice at a time: the tile's keys pass
// again, and each thread adds to the scores that it wrote.

#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/schedule.cuh"
#include "indexer/kernels/warp_queries.cuh"

namespace sparsetile::indexer {

/// sm_100 has no `mma` for e4m3 either: its assembler would widen the queries for every key.
constexpr bool widens(device::Scalar type) {
  return type == device::Scalar::kFloat8E4M3 && (!device::kHasFp8 || device::kArch == 100);
}

/// As many as 128 registers a thread hold.
constexpr int warp_heads(device::Scalar type, int slabs) {
  return least(64, 128 / (widens(type) ? 2 * slabs : slabs));
}

template <device::Scalar kScalar, int kKeySlabs, int kPaddedHeads, int kRingBytes>
struct PortableShape
    : ProductShape<kScalar, kKeySlabs, kPaddedHeads, warp_heads(kScalar, kKeySlabs)> {
  using Storage = PortableStorage<kKeySlabs, kRingBytes>;
  static constexpr bool kWidens = widens(kScalar);
  static constexpr int kStages = Storage::kStages;
  static constexpr int kStageBlocks = Storage::kStageBlocks;
  using Tiles = Schedule<kPortableWarps, PortableShape::kProductRows, kPortableLaunchRows>;

  ST_DEVICE static int slices(const ScoreParams& params) {
    return PortableShape::kSliced ? most(ceil_div(params.heads, PortableShape::kColumns), 1) : 1;
  }
};

/// Walks the block's stages ahead of the products, and starts their copies.
template <class Shape>
class KeyFeeder {
 public:
  ST_DEVICE KeyFeeder(const ScoreParams& params, typename Shape::Storage& storage,
                      const typename Shape::Tiles& tiles)
      : params_(params), storage_(storage), tiles_(tiles), slice_(Shape::slices(params)) {
    advance();
  }

  /// Commits one group of copies, which is empty after the last stage.
  ST_DEVICE void feed(u32 stage) {
    if (block_ < tile_.end_block) {
      const StageLoader<Shape> loader = next_loader();
      const Slot slot = loader.slot_of(my_key(), entry_);
      advance();
      loader.template start_rows<kWarpKeys>(storage_.keys[stage][0][0], storage_.scales[stage],
                                            device::warp_index() * kWarpKeys, slot);
    }
    ptx::commit_copies();
  }

 private:
  static constexpr int kWarpKeys = Shape::kStageBlocks * kBlockKeys / kPortableWarps;

  ST_DEVICE static int my_key() {
    return ptx::thread_index() / device::kWarpThreads * kWarpKeys +
           device::lane_index() % kWarpKeys;
  }

  ST_DEVICE StageLoader<Shape> next_loader() const {
    return {params_, storage_.table.sequence[tile_.row], block_,
            least(tile_.end_block - block_, Shape::kStageBlocks)};
  }

  /// Also asks for the next stage's page, so that no copy waits for the table.
  ST_DEVICE void advance() {
    block_ += Shape::kStageBlocks;
    if (block_ >= tile_.end_block) {
      if (++slice_ >= Shape::slices(params_)) {
        if (!tiles_.next(tile_)) return;
        slice_ = 0;
      }
      block_ = tile_.first_block;
    }
    entry_ = next_loader().entry_of(my_key());
  }

  const ScoreParams& params_;
  typename Shape::Storage& storage_;
  typename Shape::Tiles tiles_;
  Tile tile_;
  i32 block_ = 0;
  int slice_;
  TableEntry entry_{};
};

/// A warp's part of a tile: the queries that it holds, and every `step`th key from `first_key` on.
struct WarpShare {
  i32 row;
  i32 rows;
  int first_key;
  int step;
};

template <class Shape>
ST_DEVICE WarpShare share_of(const Tile& tile) {
  const int needed = ceil_div(tile.rows, Shape::kProductRows);
  const int bits = (needed > 1) + (needed > 2) + (needed > 4);
  const int warp = device::warp_index();
  const i32 skipped = (warp & ((1 << bits) - 1)) * Shape::kProductRows;
  return {tile.row + skipped, least(tile.rows - skipped, Shape::kProductRows),
          (warp >> bits) * device::kWarpRows, (kPortableWarps >> bits) * device::kWarpRows};
}

template <class Shape>
ST_DEVICE void score_portably(const ScoreParams& params) {
  constexpr int kStageKeys = Shape::kStageBlocks * kBlockKeys;
  auto& storage = *reinterpret_cast<typename Shape::Storage*>(ptx::shared_memory());
  prefetch_first_keys<Shape, kPortableWarps * device::kWarpThreads / 2>(params);
  start_scoring(params);
  typename Shape::Tiles tiles(params.rows, storage.table, storage.sums);
  KeyFeeder<Shape> feeder(params, storage, tiles);
  ST_NO_UNROLL
  for (u32 stage = 0; stage + 1 < Shape::kStages; ++stage) feeder.feed(stage);

  Epilogue<Shape> epilogue(params, 0);
  u32 stage = 0;
  for (Tile tile; tiles.next(tile);) {
    const WarpShare share = share_of<Shape>(tile);
    ST_NO_UNROLL
    for (int slice = 0; slice < Shape::slices(params); ++slice) {
      // A warp without queries loads zeros, and multiplies nothing.
      const Place place = place_of(params.rows, share.row);
      WarpQueries<Shape> queries;
      queries.load(params, place, share.rows, slice * Shape::kColumns,
                   storage.staging[device::warp_index()]);
      epilogue.take(storage.table, share.row, share.rows, place);
      for (i32 block = tile.first_block; block < tile.end_block; block += Shape::kStageBlocks) {
        ptx::wait_for_copy_groups<Shape::kStages - 2>();
        ptx::sync_block();
        feeder.feed((stage + Shape::kStages - 1) % Shape::kStages);
        epilogue.enter_stage(storage.scales[0], stage * kStageKeys, block);
        const int keys =
            share.rows > 0 ? least(tile.end_block - block, Shape::kStageBlocks) * kBlockKeys : 0;
        ST_NO_UNROLL
        for (u32 key = share.first_key; key < static_cast<u32>(keys); key += share.step) {
          const float earlier = Shape::kSliced && slice > 0 ? epilogue.written(key) : 0;
          float products[Shape::kColumns / 2];
          queries.multiply(products, ptx::shared_address(storage.keys[stage][key / kBlockKeys]),
                           key % kBlockKeys);
          epilogue.write(epilogue.sum_heads(products, queries.weights), key, earlier);
        }
        stage = (stage + 1) % Shape::kStages;
      }
    }
  }
}

}  // namespace sparsetile::indexer
