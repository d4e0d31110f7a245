#pragma once

#include <cstdint>
#include <span>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace sparsetile::cpu {

/// One thread's attention of a few heads over a list of rows, each a key whose first numbers are
/// its value. A head's bits depend on no other head, and on no stride.
class RowAttention {
 public:
  struct Shape {
    RowFormat query;
    std::int64_t value_dim;
    int max_heads;  // at most kTileHeads
  };

  /// A head's softmax before the division: weights are `exp(logit - max)`.
  struct Sums {
    float max;
    float denominator;
    const float* numerators;
  };

  RowAttention(const Kernels& kernels, const Shape& shape);

  void set_queries(std::span<const void* const> queries);

  /// Forgets the keys so far.
  void clear();

  /// Adds at most kTileKeys rows as long as a query, and meanwhile fetches the `upcoming` ones.
  /// With bfloat16 queries the rows are bfloat16.
  void add(const RowFormat& format, std::span<const void* const> rows, float scale,
           std::span<const void* const> upcoming, std::int64_t upcoming_bytes);

  /// Over the rows since `clear`.
  Sums sums(int head) const;

 private:
  void to_words(const RowFormat& format, const void* row, float* words) const;
  bool is_operand(const RowFormat& format) const;
  void pack_query(int head, const void* query);

  const Kernels& kernels_;
  Shape shape_;
  bool bfloat16_words_;
  std::int64_t words_;
  std::int64_t columns_;
  std::int64_t stride_;  // of `staged_` and `out_`
  int padded_heads_;
  int heads_ = 0;

  AlignedFloats queries_;
  AlignedFloats staged_;
  AlignedFloats zeros_;
  AlignedFloats max_;
  AlignedFloats sum_;
  AlignedFloats out_;
};

}  // namespace sparsetile::cpu
