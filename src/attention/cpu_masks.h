#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "attention/cpu_tasks.h"
#include "cpu/key_set.h"
#include "mask/evaluator.h"

namespace sparsetile::attn {

/// cpu::kTileKeys keys, from a multiple of that on.
struct KeyTile {
  std::int64_t first = 0;
  /// Those that some row of a task may see. None past the last tile.
  cpu::KeySet listed = 0;
  /// Those of them that lie in partial blocks.
  cpu::KeySet partial = 0;
};

/// One thread's view of all the masks of a call: causal, window, block lists, function and absent
/// pages.
class Masks {
 public:
  explicit Masks(const Problem& problem);

  /// Looks at the keys from `begin` to `end`, both at the edge of a tile. `task` stays alive.
  void start(const Task& task, std::int64_t begin, std::int64_t end);

  /// The first tile with listed keys at or after `from`, which is the edge of one.
  KeyTile next_tile(std::int64_t from) const;

  /// What each row of the task sees of a tile.
  std::span<cpu::KeySet> visible(const KeyTile& tile);

 private:
  void apply_function(const KeyTile& tile, int first_head, int heads);

  const Problem& problem_;
  std::optional<mask::Evaluator> function_;
  const Task* task_ = nullptr;
  std::int64_t list_ = 0;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
  std::array<cpu::KeySet, Tasks::kMaxRows> visible_{};
  /// 0 for a pair that the function allows: [queries][cpu::kTileKeys].
  std::vector<float> verdicts_;
};

}  // namespace sparsetile::attn
