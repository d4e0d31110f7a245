#pragma once

#include "device/ptx/copy.cuh"

namespace sparsetile::ptx {

ST_DEVICE void bulk_load(u32 target, const void* source, u32 bytes, u32 barrier,
                         u64 /*policy*/ = kEvictNormal) {
  sync_warp();
  if (thread_index() % 32 != 0) return;
  model::mbarrier_expect_bytes(barrier, bytes);
  model::mbarrier_arrive(barrier);
  model::bulk_load(target, source, bytes, barrier);
}

ST_DEVICE void bulk_store(void* target, u32 source, u32 bytes) {
  sync_warp();
  if (thread_index() % 32 == 0) model::bulk_store(target, source, bytes);
}

/// The model's stores are visible as soon as they have read their source.
ST_DEVICE void wait_for_bulk_stores() {
  model::wait_for_tensor_stores();
  sync_warp();
}

ST_DEVICE void wait_for_bulk_reads() { wait_for_bulk_stores(); }

ST_DEVICE void fence_async_proxy_global() {}

}  // namespace sparsetile::ptx
