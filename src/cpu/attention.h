#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/words.h"

namespace sparsetile::cpu {

using Rows = std::span<const void* const>;

/// A head's softmax before the division: weights are `exp(logit - max)`.
struct Sums {
  float max;
  float denominator;
  const float* numerators;
};

/// One thread's attention of some heads over rows of keys and values. The heads may belong to
/// several queries. A head's bits depend on no other head, and on no stride.
class RowAttention {
 public:
  struct Shape {
    RowFormat query;
    std::int64_t value_dim;
    int max_heads;
    /// Otherwise a key's first numbers are its value.
    bool separate_values = false;
  };

  /// At most kTileKeys keys. With bfloat16 queries, the rows are bfloat16 or e4m3.
  struct Step {
    RowFormat key_format;
    Rows keys;
    /// With `separate_values` only.
    RowFormat value_format{};
    Rows values{};

    float scale;
    float softcap = 0;
    const Rescore* rescore = nullptr;
    /// What each head sees; by default all. Hiding a key changes no bit of the sum of the others.
    std::span<const KeySet> visible{};

    /// Rows to fetch meanwhile.
    Rows upcoming;
    std::int64_t upcoming_bytes;
  };

  RowAttention(const Kernels& kernels, const Shape& shape);

  void set_queries(Rows queries);

  /// Forgets the keys so far.
  void clear();

  void add(const Step& step);

  /// Over the keys since `clear`.
  Sums sums(int head) const;

 private:
  /// Rows as they are multiplied, then rows of zeros.
  struct Operands {
    Operands(int staged_rows, std::int64_t words);

    std::int64_t stride;
    AlignedFloats staged;
    std::array<const void*, kTileKeys> rows{};
  };

  /// Several tiles of heads would each pair the same values.
  bool pairs_values_once(int heads) const { return format_.pairs() && heads > kTileHeads; }
  void prepare(const RowFormat& format, Rows rows, std::int64_t words, bool copy,
               Operands& operands) const;
  void add_heads(const Step& step, int first, int heads, Rows upcoming);

  const Kernels& kernels_;
  Shape shape_;
  WordFormat format_;
  std::int64_t words_;
  std::int64_t columns_;
  int padded_heads_;
  int heads_ = 0;

  Operands keys_;
  Operands values_;
  Operands pairs_;
  AlignedFloats queries_;
  AlignedFloats zeros_;
  AlignedFloats max_;
  AlignedFloats sum_;
  AlignedFloats out_;  // rows lie `values_.stride` apart
};

}  // namespace sparsetile::cpu
