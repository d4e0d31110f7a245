#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/words.h"
#include "indexer/cpu_rows.h"

namespace sparsetile::indexer {

/// One thread's scoring of blocks of rows. A tile of keys is converted once for a whole block.
/// A score's bits depend on its query and its key alone.
class Scorer {
 public:
  Scorer(const cpu::Kernels& kernels, const Scoring& scoring, int max_rows);

  /// About what it allocates.
  static std::int64_t bytes(const Scoring& scoring, int max_rows);

  /// Scores the columns `windows[i]` for each row `i` of the block.
  void scan(const RowBlock& block, std::span<const Columns> windows, const ScoreSink& sink);

 private:
  static constexpr int kRoom = cpu::kIndexTileKeys + cpu::kIndexSlack;

  /// A run of keys, and where those on present pages lie.
  struct KeyTile {
    Columns columns;
    std::vector<Columns> absent;
    int present = 0;
    std::array<const void*, cpu::kIndexTileKeys> rows{};
    std::array<const std::byte*, cpu::kIndexTileKeys> scales{};
    std::array<int, cpu::kIndexTileKeys> places{};
  };

  void pack_query(int place, std::int64_t row);
  void locate(std::int64_t sequence, const Columns& columns, KeyTile& tile) const;
  void stage(const KeyTile& tile);
  std::span<const float> score(int row, const KeyTile& tile, const Columns& columns,
                               std::span<const void* const> upcoming);

  const cpu::Kernels& kernels_;
  const Scoring& scoring_;
  cpu::WordFormat format_;
  cpu::RowFormat key_format_;
  std::int64_t words_;
  int heads_;  // whole panels

  cpu::AlignedFloats queries_;
  cpu::AlignedFloats weights_;
  cpu::AlignedFloats keys_;
  std::array<KeyTile, 2> tiles_;
  std::array<float, kRoom> scales_{};
  std::array<float, kRoom> scores_{};
};

}  // namespace sparsetile::indexer
