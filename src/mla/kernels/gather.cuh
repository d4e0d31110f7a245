#pragma once

// The producer warpgroup: the planner, and a gatherer for each chunk.

#include "mla/kernels/loaders.cuh"
#include "mla/kernels/planner.cuh"

namespace sparsetile::mla {

ST_DEVICE ptx::BoxOrigin slab_origin(const Item& item, int slab) {
  return {{item.batch, item.query, item.group, item.head, slab * kSlabColumns}};
}

template <class Shape, class Block, int kChunk>
class Gatherer {
 public:
  ST_DEVICE static void run(const AttentionParams& params) {
    const auto ring = Block::template ring<kChunk>();
    for (u32 step = 0;; ++step) {
      const u32 flags = Block::await_step(step);
      if (flags & Step::kKeys) {
        load_keys(params, step, flags & Step::kExtra ? 1 : 0);
      } else {
        ring.acquire(step);
        if (flags & Step::kStart) load_queries(params, step);
        ptx::mbarrier_arrive(ring.full_barrier(step));
      }
      Block::queue().release(step);
      if (!(flags & (Step::kKeys | Step::kStart))) break;
    }
    // The arrivals of a thread's copies must not outlive it.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  template <KeyFormat kFormat>
  ST_DEVICE static void load_keys(const Keys& keys, u32 step) {
    const auto ring = Block::template ring<kChunk>();
    Loader<Shape, kChunk, kFormat>::load(Block::template buffer<kChunk>(step), ring.full_barrier(step), keys,
                                         Block::entry(step), [&] { ring.acquire(step); });
  }

  ST_DEVICE static void load_keys(const AttentionParams& params, u32 step, int source) {
    if (Shape::kFormat == Shape::kExtraFormat || source == 0) {
      load_keys<Shape::kFormat>(params.keys[source], step);
    } else {
      load_keys<Shape::kExtraFormat>(params.keys[1], step);
    }
  }

  ST_DEVICE static void load_queries(const AttentionParams& params, u32 step) {
    if (lane_index() != 0) return;
    constexpr int kSlabs = slabs_in_chunk(Shape::kHeadDim, kChunk);
    const u32 barrier = Block::template ring<kChunk>().full_barrier(step);
    const u32 target = Block::address(Block::template buffer<kChunk>(step));
    ptx::mbarrier_expect_bytes(barrier, kSlabs * params.tiling.rows() * kSlabRowBytes);
    ST_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::tensor_load(target + slab * kSlabBytes, params.q,
                       slab_origin(Block::entry(step).item, kChunk * kChunkSlabs + slab), barrier);
    }
  }
};

template <class Shape, class Block>
ST_DEVICE void produce(const AttentionParams& params) {
  const int warp = warp_index();
  if (warp == 0) {
    Planner<Block>(params).run();
  } else if (warp == 1) {
    Gatherer<Shape, Block, 0>::run(params);
  } else if (warp == 2) {
    Gatherer<Shape, Block, 1>::run(params);
  } else {
    Gatherer<Shape, Block, 2>::run(params);
  }
}

}  // namespace sparsetile::mla
