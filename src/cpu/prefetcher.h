#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace sparsetile::cpu {

inline constexpr int kCacheLine = 64;

/// Fetches scattered rows into the second-level cache, a line at a time, from within other work.
/// Asked for all at once, they would stall that work and then leave memory idle.
class Prefetcher {
 public:
  /// Paces itself to end after about `steps` calls of `step`.
  Prefetcher(std::span<const void* const> rows, std::uint64_t row_bytes, std::uint64_t steps)
      : rows_(rows.data()), end_(rows.size() * kRow) {
    std::uintptr_t address_bits = 0;
    for (const void* row : rows) address_bits |= reinterpret_cast<std::uintptr_t>(row);
    const std::uint64_t overhang = address_bits % kCacheLine == 0 ? 0 : kCacheLine - 1;
    bytes_ = std::clamp<std::uint64_t>(row_bytes + overhang, 1, kRow);
    pace_ = std::min(end_ / steps + 1, kRow * kCacheLine / bytes_);
  }

  void step() {
    if (place_ < end_) [[likely]] {
      const auto row = reinterpret_cast<std::uintptr_t>(rows_[place_ / kRow]);
      __builtin_prefetch(reinterpret_cast<const void*>(row + place_ % kRow * bytes_ / kRow), 0, 2);
    }
    place_ += pace_;
  }

  /// Fetches what the steps did not reach.
  void finish() {
    while (place_ < end_) step();
  }

 private:
  // Places are fixed-point numbers of rows.
  static constexpr std::uint64_t kRow = std::uint64_t{1} << 32;

  const void* const* rows_;
  std::uint64_t end_;
  std::uint64_t bytes_;
  std::uint64_t pace_;
  std::uint64_t place_ = 0;
};

}  // namespace sparsetile::cpu
