#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/kernels.h"

namespace sparsetile::indexer {

/// The exact top k of scores that arrive in order of position. It keeps those above a bar, and when
/// they fill its room, drops all but the best k and raises the bar. Time is linear in the scores.
class RowSelector {
 public:
  struct Picks {
    std::vector<float> scores;
    std::vector<std::uint32_t> positions;
  };

  /// For rows of at most `columns` scores.
  RowSelector(const cpu::Kernels& kernels, std::int64_t k, std::int64_t columns);

  static std::int64_t bytes(std::int64_t k, std::int64_t columns);

  void clear();
  void add(std::int64_t first_position, std::span<const float> scores);
  /// Adds what another selector has picked from the next part of the row.
  void add(const Picks& part);

  /// The best so far, ascending.
  std::span<const std::uint32_t> positions();
  Picks picks();

 private:
  int room() const { return static_cast<int>(scores_.size()) - count_; }
  void prune();

  const cpu::Kernels& kernels_;
  int k_;
  std::vector<float> scores_;
  std::vector<std::uint32_t> positions_;
  int count_ = 0;
  float bar_ = 0;
};

}  // namespace sparsetile::indexer
