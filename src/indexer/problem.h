#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "pages/layout.h"
#include "sparsetile/indexer.h"

namespace sparsetile::indexer {

inline constexpr std::int64_t kMaxHeads = 128;
inline constexpr std::int64_t kMaxPicks = 65536;
inline constexpr std::int64_t kMaxColumns = std::int64_t{1} << 22;
inline constexpr std::size_t kMaxScratchBytes = std::size_t{256} << 20;

/// The columns of each row that count. Both bounds are clamped to 0..N, and default to those.
struct Windows {
  std::optional<Tensor> starts;  // [B, S]
  std::optional<Tensor> ends;    // [B, S]
};

/// Checked inputs of the scores. A flat `q` has B = 1 and S = T.
struct Scoring {
  Tensor q;        // [B, S, H, D]; H and D may be 0
  Tensor weights;  // [B, S, H], any floating type
  /// In `q`'s type. Flat keys are one plain page of N rows, and have no block table.
  pages::Layout keys;
  std::optional<Tensor> k_scale;      // [N], any floating type; with flat keys only
  std::optional<Tensor> block_table;  // [sequences, P]
  /// With it, row `s` belongs to the sequence that it names, or is padding with an empty window.
  /// Without it, a row of paged keys belongs to sequence `b`.
  std::optional<Tensor> q_starts;  // [sequences + 1]
  Windows windows;

  std::int64_t batch() const { return q.shape[0]; }
  std::int64_t queries() const { return q.shape[1]; }
  std::int64_t rows() const { return batch() * queries(); }
  std::int64_t heads() const { return q.shape[2]; }
  std::int64_t head_dim() const { return q.shape[3]; }
  /// N
  std::int64_t columns() const {
    return (block_table ? block_table->shape[1] : 1) * keys.page_size;
  }
};

struct ScoresProblem {
  Scoring scoring;
  Tensor scores;  // [B, S, N], float32
  /// When false, a back end need not write outside the windows.
  bool fill_outside = true;
};

struct TopKProblem {
  Tensor scores;  // [B, S, N], any floating type
  Windows windows;
  Tensor picks;  // [B, S, K], int32
};

struct SelectProblem {
  Scoring scoring;
  Tensor picks;  // [B, S, K], int32
};

// The back ends. The result has at least one element; with picks, N may be 0. Any strides.
void run_on_cpu(const ScoresProblem& problem);
void run_on_cpu(const TopKProblem& problem);
void run_on_cpu(const SelectProblem& problem);

struct GpuPlan;
void run_on_gpu(const ScoresProblem& problem, const GpuPlan& plan, const Context& context);
void run_on_gpu(const TopKProblem& problem, const GpuPlan& plan, const Context& context);
void run_on_gpu(const SelectProblem& problem, const GpuPlan& plan, const Context& context);

}  // namespace sparsetile::indexer
