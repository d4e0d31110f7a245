#pragma once

// Attention numbers a sequence's keys by where they lie in its pages. These functions look up what
// those numbers stand for in the step's tables, so one compiled kernel serves every step.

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
  Expression of_sequence(SequenceField field, const Expression& b) const;
  /// For a new token that is key `index` of sequence `b`.
  Expression of_token(TokenField field, const Expression& b, const Expression& index) const;
  /// The same for a new token, and `earlier` for a key from before the step.
  Expression of_key(TokenField field, const Expression& b, const Expression& index,
                    const Expression& earlier) const;
  Expression position(const Expression& b, const Expression& index) const;
  Expression allows(const Expression& b, const Expression& q, const Expression& kv) const;

  Table sequences_;
  Table tokens_;
  MaskFunction mask_;
};

}  // namespace sparsetile::kv
