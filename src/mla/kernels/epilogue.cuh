#pragma once

// How an item's results leave the block: lse from registers, out staged for the copy engine.

#include "device/softmax.cuh"
#include "mla/kernels/gather.cuh"

namespace sparsetile::mla {

/// Takes the whole softmax of the item's `row`th (query, head), stores its lse if `stores`, and
/// gives the factor that normalises it.
ST_DEVICE float finish_row(const AttentionParams& params, const Item& item, int row,
                           const SoftmaxRow& softmax, bool stores) {
  const Tiling& tiling = params.tiling;
  const int query = row / tiling.tile_heads;
  const int head_in_group = item.head + row % tiling.tile_heads;
  if (query >= queries_in(tiling, item) || head_in_group >= tiling.group_heads) return 0;

  const int head = item.group * tiling.group_heads + head_in_group;
  const float sink = params.sink.data == nullptr ? -infinity() : load_float(params.sink, head);
  if (stores) {
    float lse = softmax.lse(params.flash_mla_lse ? -infinity() : sink);
    if (params.flash_mla_lse && softmax.sum == 0) lse = infinity();
    *address_of<float>(params.lse, item.batch, item.query + query, head) = lse;
    if (params.max_logits.data != nullptr) {
      *address_of<float>(params.max_logits, item.batch, item.query + query, head) =
          softmax.peak * kLn2;
    }
  }
  return softmax.normaliser(sink);
}

template <class Shape, class Block, int kChunk>
ST_DEVICE void store_chunk(const AttentionParams& params, u32 step) {
  const u32 source = Block::address(Block::template buffer<kChunk>(step));
  ST_UNROLL
  for (int slab = 0; slab < slabs_in_chunk(Shape::kValueDim, kChunk); ++slab) {
    ptx::tensor_store(params.out,
                      slab_origin(Block::entry(step).finished, kChunk * kChunkSlabs + slab),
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

/// Runs a role's two kinds of step until the last.
template <class Block, class Role>
ST_DEVICE void consume(Role&& role) {
  u32 step = 0;
  u32 flags = Block::await_step(step);
  while (true) {
    role.boundary(step, flags);
    if (!(flags & Step::kStart)) return;
    while (true) {
      ++step;
      flags = Block::await_step(step);
      if (!(flags & Step::kKeys)) break;
      role.tile(step, flags);
    }
  }
}

}  // namespace sparsetile::mla
