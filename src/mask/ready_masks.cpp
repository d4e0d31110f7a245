#include "core/errors.h"
#include "core/tensor.h"
#include "sparsetile/mask.h"

namespace sparsetile::masks {

using In = const Expression&;

MaskFunction causal() {
  return MaskFunction([](In, In, In q, In kv) { return q >= kv; });
}

MaskFunction sliding_window(std::int64_t keys) {
  if (keys < 1) fail("sliding_window", "the window is {}, expected at least 1 key", keys);
  return MaskFunction([&](In, In, In q, In kv) { return (q >= kv) & (q - kv < keys); });
}

MaskFunction document(const Tensor& ids) {
  if (ids.rank() != 1 && ids.rank() != 2) {
    fail("document", "ids has shape {}, expected [L] or [B, L]", to_string(ids.shape));
  }
  const Table table(ids);
  return MaskFunction([&](In b, In, In q, In kv) {
    return ids.rank() == 1 ? table[q] == table[kv] : table(b, q) == table(b, kv);
  });
}

MaskFunction prefix(std::int64_t keys) {
  if (keys < 0) fail("prefix", "the prefix is {}, expected no negative number of keys", keys);
  return MaskFunction([&](In, In, In, In kv) { return kv < keys; });
}

MaskFunction prefix(const Tensor& keys) {
  if (keys.rank() > 1) fail("prefix", "keys has shape {}, expected [B]", to_string(keys.shape));
  const Table table(keys);
  return MaskFunction(
      [&](In b, In, In, In kv) { return kv < (keys.rank() == 0 ? table() : table[b]); });
}

}  // namespace sparsetile::masks
