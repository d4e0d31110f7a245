#pragma once

// A rotary embedding and a KV cache without pages, in float64.

#include <cstdint>
#include <optional>
#include <vector>

#include "sparsetile/kv_cache.h"
#include "support/random.h"

namespace sparsetile::test::kv {

using Numbers = std::vector<double>;

/// The types "default", "dynamic" and "longrope", which between them take every path of a kernel.
struct NaiveRope {
  RopeParameters parameters;
  RopeOptions options;
  std::int64_t pairs = 0;

  static NaiveRope random(std::int64_t head_dim, Random& random);
  Rope rope(std::int64_t head_dim) const { return Rope(head_dim, parameters, options); }
  Numbers rotated(Numbers head, std::int64_t position, std::int64_t length) const;
};

struct NaiveToken {
  std::int64_t position = 0;
  /// The index of the token that it follows, or -1.
  std::int64_t parent = -1;
  /// By layer and head. Keys are rotated, unless that is done inline.
  std::vector<Numbers> k{};
  std::vector<Numbers> v{};
};

/// It keeps all its tokens, whatever its window.
struct NaiveSequence {
  SequenceOptions options;
  std::vector<NaiveToken> tokens{};
  /// How many of the last tokens are a draft tree.
  std::int64_t tree = 0;
  /// The positions from the sinks' pages up to here may have been freed.
  std::int64_t freed_until = 0;

  std::int64_t length() const { return std::ssize(tokens); }
  bool sees(std::int64_t query_position, std::int64_t key_position) const;
  /// The indices of the tokens that one attends to.
  std::vector<std::int64_t> seen_by(std::int64_t index) const;
  void append(std::int64_t count, const std::vector<std::int64_t>& parents);
  void truncate(std::int64_t count);
  void accept(std::int64_t leaf);
};

}  // namespace sparsetile::test::kv
