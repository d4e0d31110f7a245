#pragma once

// Some microseconds pass between a block's start and its first load, while the schedule is made and
// the planner reads it. In a decoding step every key will be read, the first ones first, so
// the consumers use that time to ask L2 for those.

#include "attention/kernels/block.cuh"
#include "attention/kernels/pages.cuh"
#include "device/ptx/copy.cuh"

namespace sparsetile::attn {

template <class Block>
ST_DEVICE void prefetch_row(const Source& source, const KeyPlace& place, u32 head) {
  constexpr int kElementBytes = Block::kWidens ? 1 : 2;
  constexpr int kLineBytes = 128;
  const u8* row = static_cast<const u8*>(source.view.data) +
                  offset_of(source.view, place.page, place.row, head) * kElementBytes;
  ST_NO_UNROLL
  for (int byte = 0; byte < source.columns * kElementBytes; byte += kLineBytes) {
    ptx::prefetch(row + byte);
  }
}

/// Every consumer thread of the grid calls it, and takes at most one key of one head.
template <class Block>
ST_DEVICE void take_head_start(const AttentionParams& params) {
  const HeadStart& start = params.head_start;
  if (start.keys == 0) return;
  const u32 number =
      (ptx::thread_index() - kProducerThreads) / kWarpThreads * ptx::block_count() * kWarpThreads +
      ptx::block_index() * kWarpThreads + lane_index();
  const u32 token = start.kv_heads.divide(number);
  const int sequence = static_cast<int>(start.sequences.remainder(token));
  const int key = static_cast<int>(start.sequences.divide(token));
  if (key < start.keys) {
    const KeyPlace place = find_in_pages(params.pages, sequence, key);
    if (key < load_integer(start.kv_lengths, sequence) && place.page >= 0) {
      prefetch_row<Block>(params.k, place, start.kv_heads.remainder(number));
      prefetch_row<Block>(params.v, place, start.kv_heads.remainder(number));
    }
  }
  ptx::sync_warp();
}

}  // namespace sparsetile::attn
