#pragma once

#include <cstdint>
#include <mutex>

#include "kv_cache/ledger.h"
#include "kv_cache/memory.h"
#include "kv_cache/queue.h"
#include "kv_cache/visibility.h"

namespace sparsetile::kv {

/// What a cache shares with its steps.
struct State {
  State(const KVCacheConfig& given, const Tensor& bytes);

  void check_layer(const Checks& check, std::int64_t layer) const;
  /// `[rows, Hkv, D]` of the cache's type and on its device, for the keys (0) or the values (1).
  void check_rows(const Checks& check, const Argument& argument, int pool, std::int64_t rows) const;

  KVCacheConfig config;
  Memory memory;
  Visibility visibility;

  std::mutex mutex;
  Ledger ledger;
  Outbox outbox;
  /// Counts the changes. A step serves while it is that of its `begin`.
  std::uint64_t version = 0;
  StepFacts step;
};

}  // namespace sparsetile::kv
