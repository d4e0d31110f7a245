#pragma once

// The results that have one number a row.

#include "device/softmax.cuh"
#include "mla/kernels/picks.cuh"

namespace sparsetile::mla {

/// Where an item's row lies in the results.
struct RowPlace {
  i32 batch;
  i32 query;
  i32 head;
  bool exists;

  ST_DEVICE RowPlace(const Tiling& tiling, const Item& item, int row)
      : batch(item.batch),
        query(item.query + static_cast<i32>(tiling.by_tile_heads.divide(row))),
        head(item.group * tiling.group_heads + item.head + row -
             (query - item.query) * tiling.tile_heads),
        exists(query - item.query < queries_in(tiling, item) &&
               head < (item.group + 1) * tiling.group_heads) {}
};

/// Takes a row's whole softmax, stores its lse if `stores`, and gives the factor that normalises
/// it.
ST_DEVICE float finish_row(const RowResults& results, const RowPlace& row,
                           const device::SoftmaxRow& softmax, bool stores) {
  if (!row.exists) return 0;
  const float none = -device::infinity();
  const float sink =
      results.sink.data == nullptr ? none : device::load_float(results.sink, row.head);
  if (stores) {
    float lse = softmax.lse(results.flash_mla_lse ? none : sink);
    if (results.flash_mla_lse && softmax.sum == 0) lse = device::infinity();
    *device::address_of<float>(results.lse, row.batch, row.query, row.head) = lse;
    if (results.max_logits.data != nullptr) {
      *device::address_of<float>(results.max_logits, row.batch, row.query, row.head) =
          softmax.peak * device::kLn2;
    }
  }
  return softmax.normaliser(sink);
}

}  // namespace sparsetile::mla
