#include "kv_cache/visibility.h"

namespace sparsetile::kv {
namespace {

using In = const Expression&;

std::vector<Table> tables_of(const Memory& memory, i32* data, int fields, std::int64_t length) {
  std::vector<Table> tables;
  tables.reserve(fields);
  for (int field = 0; field < fields; ++field) {
    tables.emplace_back(memory.integers(data + field * length, {length}, {1}));
  }
  return tables;
}

}  // namespace

/// A query and a key. A kernel unrolls its function 64 times, so nothing is recorded twice.
class Visibility::Pair {
 public:
  Pair(const Visibility& owner, In b, In q, In kv)
      : tokens_(owner.tokens_),
        sinks_(owner.sequences_[kSinks][b]),
        sink_end_(owner.sequences_[kSinkEnd][b]),
        dropped_(owner.sequences_[kDropped][b]),
        origin_(owner.sequences_[kOrigin][b]),
        query_(origin_ + q),
        key_(origin_ + kv),
        is_past_(kv < owner.sequences_[kPast][b]),
        key_place_(math::where(is_past_, kv, tokens_[kPlace][key_])) {}

  Expression is_visible() const {
    const Expression entry = tokens_[kEntry][query_];
    const Expression is_ancestor =
        (tokens_[kEntry][key_] <= entry) & (entry < tokens_[kExit][key_]);
    const Expression is_kept = (key_place_ < sinks_) | (key_place_ > tokens_[kHorizon][query_]);
    return (is_past_ | is_ancestor) & is_kept;
  }

  Expression query_position() const { return position(tokens_[kPlace][query_]); }
  Expression key_position() const { return position(key_place_); }

 private:
  Expression position(In place) const {
    return place + math::where(place < sink_end_, 0, dropped_);
  }

  const std::vector<Table>& tokens_;
  Expression sinks_;
  Expression sink_end_;
  Expression dropped_;
  Expression origin_;
  /// Among the step's tokens. That of a key from before the step means nothing.
  Expression query_;
  Expression key_;
  Expression is_past_;
  Expression key_place_;
};

Visibility::Visibility(const Memory& memory)
    : sequences_(
          tables_of(memory, memory.tables().sequences, kSequenceFields, memory.tables().max_seqs)),
      tokens_(tables_of(memory, memory.tables().tokens, kTokenFields, memory.tables().max_tokens)),
      mask_([this](In b, In, In q, In kv) { return Pair(*this, b, q, kv).is_visible(); }) {}

MaskFunction Visibility::placed(const MaskFunction& function) const {
  return MaskFunction([&](In b, In h, In q, In kv) {
    const Pair pair(*this, b, q, kv);
    return pair.is_visible() & function(b, h, pair.query_position(), pair.key_position());
  });
}

ScoreFunction Visibility::placed(const ScoreFunction& function) const {
  return ScoreFunction([&](In x, In b, In h, In q, In kv) {
    const Pair pair(*this, b, q, kv);
    return function(x, b, h, pair.query_position(), pair.key_position());
  });
}

}  // namespace sparsetile::kv
