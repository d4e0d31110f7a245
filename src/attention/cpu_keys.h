#pragma once

// Nothing else on the CPU knows how keys and values are stored.

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "attention/cpu_tasks.h"
#include "cpu/attention.h"

namespace sparsetile::attn {

/// Those of `keys`, which count from position `first` of a paged sequence, whose page exists.
cpu::KeySet present_keys(const Problem& problem, const Task& task, std::int64_t first,
                         cpu::KeySet keys);

/// Where a run of a task's keys and values lies.
class KeyRows {
 public:
  explicit KeyRows(const Problem& problem) : problem_(problem) {}

  /// Takes at most cpu::kTileKeys keys, from position `first` of the sequence on. The last one is
  /// present, and stands in for those that are not.
  void locate(const Task& task, std::int64_t first, int count);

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
  /// Points `keys` keys from `at` on to the rows from `[outer, inner, head]` on.
  void place(int at, int keys, std::int64_t outer, std::int64_t inner, std::int64_t head);

  const Problem& problem_;
  std::array<const void*, 2 * cpu::kTileKeys> rows_{};
  std::size_t count_ = 0;
};

/// One thread's copy of a run of keys, under the problem's rotation.
class RotatedKeys {
 public:
  RotatedKeys(const Problem& problem, const cpu::Kernels& kernels);

  /// `rows` start at position `first` of the task's sequence. The result lasts until the next call.
  cpu::Rows rotate(const Task& task, std::int64_t first, const KeyRows& rows);

  const cpu::RowFormat& format() const { return format_; }

 private:
  const KeyRotation& rotation_;
  const cpu::Kernels& kernels_;
  cpu::RowFormat format_;
  std::vector<float> frequencies_;
  std::vector<float> numbers_;
  std::int64_t stride_;
  cpu::AlignedFloats rotated_;
  std::array<const void*, cpu::kTileKeys> rows_{};
};

}  // namespace sparsetile::attn
