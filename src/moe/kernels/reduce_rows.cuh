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
  const int warp = device::warp_index();
  const int blocks = ptx::block_count();
  RowReducer<kType, kPath> reducer(ptx::shared_memory() + warp * reduce_warp_bytes(kPath));
  reducer.run(ListedRows{params}, params.shape,
              {warp * blocks + ptx::block_index(), reduce_warps(kPath) * blocks});
}

}  // namespace sparsetile::moe
