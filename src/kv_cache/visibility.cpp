#include "kv_cache/visibility.h"

namespace sparsetile::kv {
namespace {

using In = const Expression&;

Table table_of(const Memory& memory, i32* data, std::int64_t fields, std::int64_t columns) {
  return Table(memory.integers(data, {fields, columns}, {columns, 1}));
}

}  // namespace

Visibility::Visibility(const Memory& memory)
    : sequences_(
          table_of(memory, memory.tables().sequences, kSequenceFields, memory.tables().max_seqs)),
      tokens_(table_of(memory, memory.tables().tokens, kTokenFields, memory.tables().max_tokens)),
      mask_([this](In b, In, In q, In kv) { return allows(b, q, kv); }) {}

Expression Visibility::of_sequence(SequenceField field, In b) const {
  return sequences_(int{field}, b);
}

Expression Visibility::of_token(TokenField field, In b, In index) const {
  return tokens_(int{field}, of_sequence(kOrigin, b) + index);
}

Expression Visibility::of_key(TokenField field, In b, In index, In earlier) const {
  return math::where(index < of_sequence(kPast, b), earlier, of_token(field, b, index));
}

Expression Visibility::position(In b, In index) const {
  const Expression place = of_key(kPlace, b, index, index);
  return place + math::where(place < of_sequence(kSinkEnd, b), 0, of_sequence(kDropped, b));
}

Expression Visibility::allows(In b, In q, In kv) const {
  const Expression entry = of_token(kEntry, b, q);
  const Expression place = of_key(kPlace, b, kv, kv);
  const Expression precedes =
      (of_key(kEntry, b, kv, 0) <= entry) & (entry < of_key(kExit, b, kv, kNoWindow));
  return precedes & ((place < of_sequence(kSinks, b)) | (place > of_token(kHorizon, b, q)));
}

MaskFunction Visibility::placed(const MaskFunction& function) const {
  return MaskFunction([&](In b, In h, In q, In kv) {
    return allows(b, q, kv) & function(b, h, position(b, q), position(b, kv));
  });
}

ScoreFunction Visibility::placed(const ScoreFunction& function) const {
  return ScoreFunction([&](In x, In b, In h, In q, In kv) {
    return function(x, b, h, position(b, q), position(b, kv));
  });
}

}  // namespace sparsetile::kv
