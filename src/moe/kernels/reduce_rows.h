#pragma once

#include "device/view.h"
#include "moe/kernels/reduce.h"

namespace sparsetile::moe {

/// A call of reduce_rows. A bias is source 0, before the listed ones.
struct ReduceRowsParams {
  ReduceShape shape;
  i64 row_count;
  device::View<2> rows;     // [row_count, width]
  device::View<2> sources;  // [tokens, K]
  device::View<2> weights;  // [tokens, K], optional
  device::View<2> bias;     // [tokens, width], optional
  device::View<2> out;      // [tokens, width]
};

/// A block's shared memory: that of its warps, then the word by which they take turns.
constexpr int reduce_rows_shared_bytes(ReducePath path) {
  return reduce_warps(path) * reduce_warp_bytes(path) + static_cast<int>(sizeof(u32));
}

}  // namespace sparsetile::moe
