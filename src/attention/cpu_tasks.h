#pragma once

#include <cstdint>
#include <vector>

#include "attention/problem.h"

namespace sparsetile::attn {

/// Neighbouring queries of a sequence, for some heads that share their keys and their block lists.
/// Its rows count through [queries, heads].
struct Task {
  std::int64_t b;
  /// Padding rows have a sequence without keys.
  mask::Sequence sequence;
  /// The index of the arrays' first dimension.
  std::int64_t batch;
  std::int64_t first_query;
  int queries;
  std::int64_t kv_head;
  std::int64_t first_head;
  int heads;

  int rows() const { return queries * heads; }
  std::int64_t position() const { return sequence.q_offset + first_query; }
  std::int64_t head(int row) const { return first_head + row % heads; }

  /// Where a row starts in a tensor shaped [B, Lq, Hq, ...].
  std::int64_t offset(const Tensor& tensor, int row) const {
    const std::int64_t query = sequence.q_begin + first_query + row / heads;
    return batch * tensor.strides[0] + query * tensor.strides[1] + head(row) * tensor.strides[2];
  }
};

/// Cuts a problem into tasks, none of which crosses a row of blocks.
class Tasks {
 public:
  static constexpr int kMaxRows = 256;

  Tasks(const Problem& problem, int threads);

  std::int64_t count() const { return ends_.back(); }
  int max_rows() const { return queries_ * heads_; }
  /// The most keys of any sequence.
  std::int64_t most_keys() const;
  Task operator[](std::int64_t item) const;

 private:
  std::int64_t head_blocks() const;
  void number();

  const Problem& problem_;
  std::vector<mask::Sequence> sequences_;
  /// Of each sequence's tasks.
  std::vector<std::int64_t> ends_;
  int heads_;
  int queries_;
};

}  // namespace sparsetile::attn
