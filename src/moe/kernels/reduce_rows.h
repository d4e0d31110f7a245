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

}  // namespace sparsetile::moe
