#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "mask/kernels/blocks.h"
#include "mask/kernels/captures.h"
#include "mask/program.h"
#include "sparsetile/expression.h"

namespace sparsetile::mask {

/// Pairs of one sequence and head. `q` and `kv` are the first positions; `q` includes `q_offset`.
struct Rectangle {
  std::int64_t b;
  std::int64_t h;
  std::int64_t q;
  std::int64_t queries;
  std::int64_t kv;
  std::int64_t keys;
};

/// Logits of a rectangle. Vectors run along a stride of 1, which one of the two must be.
struct Logits {
  float* data;
  std::int64_t query_stride;
  std::int64_t key_stride;
};

/// Runs a function on the CPU, a vector of pairs at a time. What depends only on the query, or only
/// on the key, is computed once for a rectangle. Each thread has its own.
class Evaluator {
 public:
  /// The function's tables are on the CPU and not empty. It outlives the evaluator.
  explicit Evaluator(const Function& function);

  /// A score function replaces the logits. A mask function sets those it refuses to -inf.
  void apply(const Rectangle& pairs, const Logits& logits);

  /// For a mask function: the exact kind of each block of `side` keys in a row of blocks. The
  /// rectangle is not empty, and has at most kLanes queries.
  void classify(const Rectangle& pairs, std::int64_t side, std::span<Kind> kinds);

  static constexpr int kLanes = 256;

 private:
  struct alignas(64) Register {
    std::byte bytes[kLanes * sizeof(std::int64_t)];
  };

  void run(const std::vector<int>& nodes, int lanes);
  void enter_head(std::int64_t b, std::int64_t h);
  const Stage& run_axis(Variable axis, std::int64_t first, int lanes);
  template <class Visit>
  void for_each_line(const Rectangle& pairs, Variable along, const Visit& visit);
  Kind scan(const Rectangle& pairs);
  Bounds measure(int node, int lanes) const;
  void measure_columns(const Rectangle& pairs, std::int64_t side);
  Integers bound_pairs();

  const Program& program_;
  std::vector<Register> registers_;  // one for each node
  std::vector<Register> lines_;      // the edge of the axis that is not along the vectors
  std::int64_t b_ = -1;
  std::int64_t h_ = -1;

  std::vector<Bounds> bounds_;  // one for each node
  /// For each block, those of the keys' edge, and what they were measured for.
  std::vector<Bounds> column_bounds_;
  std::array<std::int64_t, 5> columns_of_{};
};

}  // namespace sparsetile::mask
