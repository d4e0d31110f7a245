#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/cpu_tasks.h"
#include "cpu/attention.h"

namespace sparsetile::attn {

/// Where a run of a task's keys and values lies. Nothing else on the CPU knows how they are stored.
class KeyRows {
 public:
  explicit KeyRows(const Problem& problem) : problem_(problem) {}

  /// Takes at most cpu::kTileKeys keys, from position `first` of the sequence on.
  void locate(const Task& task, std::int64_t first, int count) {
    count_ = count;
    const void** to = rows_.data();
    for (const Tensor* tensor : {&problem_.k, &problem_.v}) {
      const Dims& strides = tensor->strides;
      const std::int64_t offset = task.batch * strides[0] + task.kv_head * strides[2] +
                                  (task.sequence.kv_begin + first) * strides[1];
      const auto* row = static_cast<const std::byte*>(cpu::address_of(*tensor, offset));
      const std::int64_t step = strides[1] * size_of(tensor->dtype);
      for (int key = 0; key < count; ++key) *to++ = row + key * step;
    }
  }

  void clear() { count_ = 0; }

  cpu::Rows all() const { return cpu::Rows(rows_).first(2 * count_); }
  cpu::Rows keys() const { return all().first(count_); }
  cpu::Rows values() const { return all().last(count_); }

  cpu::RowFormat key_format() const { return cpu::RowFormat::of(problem_.k); }
  cpu::RowFormat value_format() const { return cpu::RowFormat::of(problem_.v); }

  std::int64_t row_bytes() const {
    return std::max(key_format().contiguous_bytes(), value_format().contiguous_bytes());
  }

 private:
  const Problem& problem_;
  std::array<const void*, 2 * cpu::kTileKeys> rows_{};
  std::size_t count_ = 0;
};

}  // namespace sparsetile::attn
