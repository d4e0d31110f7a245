#pragma once

// Attention numbers a sequence's keys by where they lie in its pages. These functions look up what
// those numbers stand for in the step's tables, so one compiled kernel serves every step.

#include <vector>

#include "kv_cache/memory.h"
#include "sparsetile/expression.h"

namespace sparsetile::kv {

class Visibility {
 public:
  explicit Visibility(const Memory& memory);

  /// Windows, sinks and draft trees. It goes with `causal`.
  const MaskFunction& mask() const { return mask_; }

  /// Functions of true positions, as attention must be given them. The mask includes `mask()`.
  MaskFunction placed(const MaskFunction& function) const;
  ScoreFunction placed(const ScoreFunction& function) const;

 private:
  class Pair;

  /// One for each SequenceField, and each TokenField.
  std::vector<Table> sequences_;
  std::vector<Table> tokens_;
  MaskFunction mask_;
};

}  // namespace sparsetile::kv
