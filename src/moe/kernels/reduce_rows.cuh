#pragma once

// reduce_rows: the loop of reduce.cuh over lists of row numbers, with a block a multiprocessor.

#include "device/view.cuh"
#include "moe/kernels/reduce.cuh"
#include "moe/kernels/reduce_rows.h"

namespace sparsetile::moe {

struct ListedRows {
  const ReduceRowsParams& params;

  ST_DEVICE Target target(i64 token) const {
    return {device::address_of<u16>(params.out, token), params.out.strides[1]};
  }

  ST_DEVICE Source source(i64 token, int k) const {
    if (params.bias.data != nullptr && k-- == 0) {
      return {device::address_of<u16>(params.bias, token), 1, params.bias.strides[1]};
    }
    const i64 row = device::load_integer(params.sources, token, k);
    const float weight =
        params.weights.data == nullptr ? 1 : device::load_float(params.weights, token, k);
    if (row < 0 || row >= params.row_count) return {};
    return {device::address_of<u16>(params.rows, row), weight, params.rows.strides[1]};
  }
};

template <Half kType, ReducePath kPath>
ST_DEVICE void reduce_listed_rows(const ReduceRowsParams& params) {
  constexpr int kWarps = reduce_warps(kPath);
  const auto shared_of = [](int warp) {
    return ptx::shared_memory() + warp * reduce_warp_bytes(kPath);
  };
  u32* const turns = reinterpret_cast<u32*>(shared_of(kWarps));
  if (ptx::thread_index() == 0) *turns = 0;
  RowReducer<kType, kPath> reducer(shared_of(device::warp_index()));
  ptx::sync_block();
  reducer.run(ListedRows{params}, params.shape,
              {ptx::block_index(), ptx::block_count(), turns, kWarps});
}

}  // namespace sparsetile::moe
