#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "mask/kernels/batch.h"
#include "sparsetile/tensor.h"

namespace sparsetile::mask {

/// How a call's rows fall into sequences. The arrays hold integers of either type, never trusted.
struct Batch {
  std::int64_t count = 0;
  /// Of all sequences together where there are starts, and else of each.
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::optional<Tensor> q_starts{};    // [count + 1]
  std::optional<Tensor> kv_starts{};   // [count + 1]; only with q_starts
  std::optional<Tensor> kv_lengths{};  // [count]; not with kv_starts
  /// With neither of these, a sequence's last query stands at its last key.
  std::optional<Tensor> q_offsets{};  // [count]
  std::optional<std::int64_t> q_offset{};

  bool ragged() const { return q_starts.has_value(); }
};

/// One sequence, clamped to what exists. Without starts it begins at row 0.
struct Sequence {
  std::int64_t q_begin = 0;
  std::int64_t queries = 0;
  std::int64_t kv_begin = 0;
  std::int64_t keys = 0;
  std::int64_t q_offset = 0;
};

/// For a batch on the CPU. `q_starts` is clamped to the rows and raised to its running maximum, so
/// sequences follow each other without gaps; rows before the first and after the last are padding.
/// A sequence's keys are clamped on their own, and offsets to kMaxLength either way.
std::vector<Sequence> sequences(const Batch& batch);

DeviceBatch device_batch(const Batch& batch);

}  // namespace sparsetile::mask
