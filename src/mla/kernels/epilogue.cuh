#pragma once

// How a whole item's out leaves a block on Hopper: staged for the copy engine.

#include "mla/kernels/gather.cuh"
#include "mla/kernels/item_end.cuh"

namespace sparsetile::mla {

template <class Shape, class Block, int kChunk>
ST_DEVICE void store_chunk(const AttentionParams& params, u32 step) {
  const u32 source = Block::address(Block::template buffer<kChunk>(step));
  ST_UNROLL
  for (int slab = 0; slab < slabs_in_chunk(Shape::kValueDim, kChunk); ++slab) {
    ptx::tensor_store(params.out,
                      slab_origin(Block::entry(step).finished.item, kChunk * kChunkSlabs + slab),
                      source + slab * kSlabBytes);
  }
}

/// The summers' end of a boundary: sends off what was staged in its buffers, and releases them.
template <class Shape, class Block>
ST_DEVICE void close_boundary(const AttentionParams& params, u32 step, u32 flags) {
  if (flags & Step::kFinish) {
    ptx::fence_async_proxy();
    ptx::sync_threads(kSummerBarrier, kGroupThreads);
    if (thread_in_group() == 0) {
      store_chunk<Shape, Block, 0>(params, step);
      store_chunk<Shape, Block, 1>(params, step);
      store_chunk<Shape, Block, 2>(params, step);
      ptx::wait_for_tensor_stores();
    }
  }
  Block::template ring<0>().release(step);
  Block::template ring<1>().release(step);
  Block::template ring<2>().release(step);
  Block::queue().release(step);
}

}  // namespace sparsetile::mla
