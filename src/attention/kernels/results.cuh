#pragma once

// What the epilogue and the join share.

#include "attention/kernels/params.h"
#include "device/softmax.cuh"
#include "device/view.cuh"

namespace sparsetile::attn {

/// How far a row of a tile lies from the first, in a view that starts [B, Lq, Hq].
template <int kRank>
ST_DEVICE i64 row_offset(const device::View<kRank>& view, const Packing& packing, int row) {
  return static_cast<u32>(packing.query(row)) * view.strides[1] +
         static_cast<u32>(packing.head(row)) * view.strides[2];
}

ST_DEVICE float sink_of(const Results& results, int head) {
  return results.sink.data == nullptr ? -device::infinity()
                                      : device::load_float(results.sink, head);
}

}  // namespace sparsetile::attn
