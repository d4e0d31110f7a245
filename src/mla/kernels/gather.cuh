#pragma once

// The producer warpgroup: the planner, and a gatherer for each chunk.

#include "mla/kernels/loaders.cuh"
#include "mla/kernels/planner.cuh"

namespace sparsetile::mla {

ST_DEVICE ptx::BoxOrigin slab_origin(const Item& item, int slab) {
  return {{item.batch, item.query, item.group, item.head, slab * kSlabColumns}};
}

/// One warp, which fetches the chunks from `kFirst` up to, not including, `kEnd`.
template <class Shape, class Block, int kFirst, int kEnd>
class Gatherer {
 public:
  ST_DEVICE static void run(const AttentionParams& params) {
    for (u32 step = 0;; ++step) {
      const u32 flags = Block::await_step(step);
      if ((flags & Step::kKeys) && is_in_boxes(params, step)) {
        for_chunks<kFirst, kEnd>([&]<int kChunk>() { fetch_boxes<kChunk>(params, step); });
      } else if (flags & Step::kKeys) {
        const Keys& keys = params.keys[flags & Step::kExtra ? 1 : 0];
        with_format<Shape>(flags, [&]<KeyFormat kFormat>() { fetch_keys<kFormat>(keys, step); });
      } else {
        for_chunks<kFirst, kEnd>([&]<int kChunk>() { fetch_queries<kChunk>(params, step, flags); });
      }
      Block::queue().release(step);
      if (!(flags & (Step::kKeys | Step::kStart))) break;
    }
    // The arrivals of a thread's copies must not outlive it.
    ptx::wait_for_copies();
  }

 private:
  static constexpr bool kAligned = Shape::kAlignedKeys;

  template <int kChunk>
  ST_DEVICE static auto pipeline() {
    return Shape::kWidens ? Block::template landing<kChunk>() : Block::template ring<kChunk>();
  }

  ST_DEVICE static void arrive_with_keys(u32 barrier) {
    if constexpr (kAligned) {
      ptx::arrive_after_copies(barrier);
    } else {
      ptx::fence_async_proxy();
      ptx::mbarrier_arrive(barrier);
    }
  }

  template <KeyFormat kFormat>
  ST_DEVICE static void fetch_keys(const Keys& keys, u32 step) {
    const Step& entry = Block::entry(step);
    if constexpr (kFormat == KeyFormat::kPlain) {
      for_chunks<kFirst, kEnd>([&]<int kChunk>() {
        fetch_plain_chunk<Shape, kChunk>(Block::template buffer<kChunk>(step), keys, entry,
                                         [&] { pipeline<kChunk>().acquire(step); });
        arrive_with_keys(pipeline<kChunk>().full_barrier(step));
      });
    } else {
      const Fp8Fetch<kAligned, Fp8Tile<kFormat>> fetch(keys, entry);
      for_chunks<kFirst, kEnd>([&]<int kChunk>() {
        pipeline<kChunk>().acquire(step);
        fetch.template chunk<kChunk>(Block::template buffer<kChunk>(step));
        if constexpr (kChunk == 0 || kChunk == kSummersChunk) {
          fetch.scales(Block::template buffer<kChunk>(step), keys, entry);
        }
        arrive_with_keys(pipeline<kChunk>().full_barrier(step));
      });
    }
  }

  /// Whether the tile is made of whole runs of rows, which the copy engine can take.
  ST_DEVICE static bool is_in_boxes(const AttentionParams& params, u32 step) {
    if (Shape::kWidens || !kAligned || params.box_keys == 0) return false;
    // Rows are absent by whole pages, or up to the tile's end.
    return ptx::ballot(Block::entry(step).rows[2 * lane_index() + 1] < 0) == 0;
  }

  /// A lane takes one slab of one box.
  template <int kChunk>
  ST_DEVICE static void fetch_boxes(const AttentionParams& params, u32 step) {
    constexpr int kSlabs = slabs_in_chunk(Shape::kHeadDim, kChunk);
    const int slab = lane_index() % 4;
    const int first = lane_index() / 4 * params.box_keys;
    const i32 slot = Block::entry(step).rows[first % kTileKeys];
    const Divisor& page_size = params.keys[0].page_size;
    const ptx::BoxOrigin origin{{0, 0, static_cast<int>(page_size.divide(slot)),
                                 static_cast<int>(page_size.remainder(slot)),
                                 (kChunk * kChunkSlabs + slab) * kSlabColumns}};
    const u32 barrier = pipeline<kChunk>().full_barrier(step);
    pipeline<kChunk>().acquire(step);
    if (lane_index() == 0) ptx::mbarrier_expect_bytes(barrier, kSlabs * kSlabBytes);
    ptx::sync_warp();
    if (slab < kSlabs && first < kTileKeys) {
      const u32 target = Block::address(Block::template buffer<kChunk>(step));
      ptx::tensor_load(target + slab * kSlabBytes + first * kSlabRowBytes, params.pages, origin,
                       barrier, ptx::kEvictNormal);
    }
    ptx::mbarrier_arrive(barrier);
  }

  template <int kChunk>
  ST_DEVICE static void fetch_queries(const AttentionParams& params, u32 step, u32 flags) {
    constexpr int kSlabs = slabs_in_chunk(Shape::kHeadDim, kChunk);
    const u32 barrier = pipeline<kChunk>().full_barrier(step);
    pipeline<kChunk>().acquire(step);
    if ((flags & Step::kStart) && lane_index() == 0) {
      const u32 target = Block::address(Block::template buffer<kChunk>(step));
      ptx::mbarrier_expect_bytes(barrier, kSlabs * params.tiling.rows() * kSlabRowBytes);
      ST_NO_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::tensor_load(target + slab * kSlabBytes, params.q,
                         slab_origin(Block::entry(step).item, kChunk * kChunkSlabs + slab),
                         barrier);
      }
    }
    ptx::mbarrier_arrive(barrier);
  }
};

template <class Shape, class Block>
ST_DEVICE void produce(const AttentionParams& params) {
  const int warp = warp_index();
  if (warp == 0) {
    Planner<Block>(params).run();
  } else if constexpr (Shape::kWidens) {
    if (warp == 1) {
      Gatherer<Shape, Block, 0, kChunks>::run(params);
    } else {
      widen_steps<Shape, Block>();
    }
  } else if (warp == 1) {
    Gatherer<Shape, Block, 0, 1>::run(params);
  } else if (warp == 2) {
    Gatherer<Shape, Block, 1, 2>::run(params);
  } else {
    Gatherer<Shape, Block, 2, 3>::run(params);
  }
}

}  // namespace sparsetile::mla
