#pragma once

// How an item's results leave the block. A whole item's lse goes from registers, and its out is
// staged for the copy engine. A part of an item leaves its float32 sums for join.cuh.

#include "mla/kernels/gather.cuh"
#include "mla/kernels/results.cuh"

namespace sparsetile::mla {

/// Ends the `row`th row of a boundary's finished item, given its softmax over this block's keys.
/// One thread of the row `stores`. Gives the factor for the row's sums.
ST_DEVICE float end_row(const AttentionParams& params, const Step& step, int row,
                        const SoftmaxRow& softmax, bool stores) {
  if (step.finished.partial == kWholeItem) {
    return finish_row(params.results, RowPlace(params.tiling, step.finished.item, row), softmax,
                      stores);
  }
  if (stores && row < params.tiling.rows()) {
    params.partials.softmax[step.finished.partial * params.tiling.row_groups() * 8 + row] = {
        softmax.reference, softmax.peak, softmax.sum};
  }
  return 1;
}

/// A row's partial sums, with column `c` at `partial_column(c)`; null for a row that the item
/// lacks.
template <class Shape>
ST_DEVICE float* partial_sums(const AttentionParams& params, i32 slot, int row) {
  if (row >= params.tiling.rows()) return nullptr;
  return params.partials.sums + partial_row(params.tiling, slot, row, Shape::kValueDim);
}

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

/// Runs a role's two kinds of step until the last.
template <class Block, class Role>
ST_DEVICE void consume(Role&& role) {
  u32 step = 0;
  u32 flags = Block::await_step(step);
  while (true) {
    role.boundary(step, flags);
    if (!(flags & Step::kStart)) return;
    while (true) {
      flags = Block::await_step(++step);
      if (!(flags & Step::kKeys)) break;
      role.tile(step, flags);
    }
  }
}

}  // namespace sparsetile::mla
