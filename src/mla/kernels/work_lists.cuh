#pragma once

// Lists the query tiles that share a gather for the wide kernel, and the other tiles' queries for
// the narrow one. One block. Both lists run last first and keep neighbours together, for L2.

#include "device/ptx/grid.cuh"
#include "mla/kernels/picks.cuh"

namespace sparsetile::mla {

ST_DEVICE void list_work(const WorkListParams& params) {
  auto& scratch =
      *reinterpret_cast<u32(*)[kScheduleThreads / device::kWarpThreads]>(ptx::shared_memory());
  const Tiling& tiling = params.tiling;
  ptx::admit_next_kernel();
  ptx::wait_for_previous_kernel();
  u32 shared = 0;
  u32 alone = 0;
  for (int last = tiling.items - 1; last >= 0; last -= kScheduleThreads) {
    const int index = last - ptx::thread_index();
    const Item item = decode_item(tiling, index < 0 ? 0 : index);
    const bool shares = index >= 0 && params.union_sizes[index] != kNotShared;
    const int singles = index >= 0 && !shares ? queries_in(tiling, item) : 0;

    // Both counts fit 16 bits, so one sum serves.
    const auto [before, total] = device::block_sum((singles << 16) | (shares ? 1 : 0), scratch);
    if (shares) params.shared.list[shared + (before & 0xFFFF)] = index;
    const int first_query = (item.batch * tiling.groups + item.group) * tiling.queries + item.query;
    for (int i = 0; i < singles; ++i) {
      params.alone.list[alone + (before >> 16) + i] = first_query + singles - 1 - i;
    }
    shared += total & 0xFFFF;
    alone += total >> 16;
  }
  if (ptx::thread_index() == 0) {
    *params.shared.counters = {0, shared};
    *params.alone.counters = {0, alone};
  }
}

}  // namespace sparsetile::mla
