#pragma once

#include <array>
#include <cstdint>

#include "kv_cache/kernels/params.h"
#include "sparsetile/kv_cache.h"

namespace sparsetile::kv {

/// Where the pages and the tables lie in a cache's memory.
class Memory {
 public:
  /// Checks the configuration. Without `base`, only `bytes` means anything.
  explicit Memory(const KVCacheConfig& config, void* base = nullptr, Device device = {});

  std::int64_t bytes() const { return bytes_; }
  Tensor all() const { return Tensor::contiguous(tables_.pages, DType::kUInt8, {bytes_}, device_); }
  Device device() const { return device_; }
  const Tables& tables() const { return tables_; }
  /// The keys, then the values.
  const std::array<Pool, kPools>& pools() const { return pools_; }

  /// `[num_pages, page_size, Hkv, D]`
  Tensor pages(int pool, std::int64_t layer) const;
  /// `[num_pages * page_size, Hkv, D]`
  Tensor slots(int pool, std::int64_t layer) const;
  /// `[kPools, layers, Hkv]`, from this entry on. Null unless the pages are e4m3.
  float* scales(int pool, std::int64_t layer) const;

  Tensor integers(i32* data, const Dims& shape, const Dims& strides) const {
    return {data, DType::kInt32, shape, strides, device_};
  }

 private:
  /// The next `count` elements.
  template <class T>
  T* take(std::int64_t count);
  void place_tables(const KVCacheConfig& config);

  std::uintptr_t base_;
  Device device_;
  std::int64_t layers_;
  std::int64_t heads_;
  std::int64_t num_pages_;
  std::array<std::int64_t, kPools> columns_;
  DType stored_;
  std::int64_t bytes_ = 0;
  Tables tables_{};
  float* scales_ = nullptr;
  std::array<Pool, kPools> pools_{};
};

}  // namespace sparsetile::kv
