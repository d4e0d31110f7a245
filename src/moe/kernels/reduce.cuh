#pragma once

// The loop that sums each token's rows; reduce.h has its policies and its arithmetic.
//
// Warps work alone: there is no block barrier and no scratch in global memory. A row is cut into
// equal pieces whose sums fit a warp's registers. A task is one token, or with few tokens a share
// of its pieces, and the tasks are dealt to the warps in turn.

#include "moe/kernels/reduce_plain.cuh"
#include "moe/kernels/reduce_staged.cuh"

namespace sparsetile::moe {

/// A warp's place among all that share a loop.
struct Worker {
  int index;
  int count;
};

template <Half kType, ReducePath kPath>
struct SummerOf {
  using Type = StagedSummer<kType>;
};
template <Half kType>
struct SummerOf<kType, ReducePath::kVectors> {
  using Type = PlainSummer<VectorColumns<kType>, 4>;
};
template <Half kType>
struct SummerOf<kType, ReducePath::kElements> {
  using Type = PlainSummer<SingleColumns<kType>, 2>;
};

/// How a row is cut.
struct RowCut {
  int piece_columns;
  int tasks;
  i64 task_columns;
};

template <int kMostColumns, int kTasksAWorker>
ST_DEVICE RowCut cut_row(const ReduceShape& shape, int workers) {
  // Pieces start on the 128-byte lines of an aligned row.
  constexpr u32 kLineColumns = 64;
  const auto lines = static_cast<u32>(ceil_div<i64>(shape.width, kLineColumns));
  const u32 pieces = ceil_div(lines, kMostColumns / kLineColumns);
  const u32 piece_columns = ceil_div(lines, pieces) * kLineColumns;
  const u32 wanted = kTasksAWorker * workers;
  const u32 shares = shape.tokens >= wanted ? 1 : ceil_div(wanted, static_cast<u32>(shape.tokens));
  const u32 task_pieces = ceil_div(pieces, shares);
  return {static_cast<int>(piece_columns), static_cast<int>(ceil_div(pieces, task_pieces)),
          i64{task_pieces} * piece_columns};
}

ST_DEVICE void store_zeros(const Target& target, const Piece& piece, bool aligned) {
  u16* const row = static_cast<u16*>(target.row);
  const int columns = aligned ? kVectorColumns : 1;
  ST_NO_UNROLL
  for (int i = device::lane_index() * columns; i < piece.columns; i += kWarpThreads * columns) {
    if (aligned) {
      *reinterpret_cast<Words4*>(row + piece.first + i) = {};
    } else {
      row[(piece.first + i) * target.step] = 0;
    }
  }
}

/// A whole warp makes one, once in a kernel, and calls `run` any number of times.
template <Half kType, ReducePath kPath, class Summer = typename SummerOf<kType, kPath>::Type,
          int kTasksAWorker = 16>
class RowReducer {
 public:
  /// `shared` has `reduce_warp_bytes(kPath)` bytes for this warp alone.
  ST_DEVICE explicit RowReducer(u8* shared) : summer_(shared) {}

  /// The sources are complete before the call, and this warp's results after it. All lanes call
  /// `policy.target`, and one lane `policy.source`.
  template <class Policy>
  ST_DEVICE void run(const Policy& policy, const ReduceShape& shape, const Worker& worker) {
    if (shape.tokens <= 0 || shape.width <= 0) return;
    const RowCut cut = cut_row<Summer::kColumns, kTasksAWorker>(shape, worker.count);
    summer_.begin(shape.start);
    i64 token = worker.index / cut.tasks;
    int task = worker.index % cut.tasks;
    const int token_step = worker.count / cut.tasks;
    const int task_step = worker.count % cut.tasks;
    ST_NO_UNROLL
    while (token < shape.tokens) {
      run_task(policy, shape, cut, token, task * cut.task_columns);
      token += token_step;
      task += task_step;
      if (task >= cut.tasks) {
        task -= cut.tasks;
        ++token;
      }
    }
    summer_.end();
  }

 private:
  template <class Policy>
  ST_DEVICE void run_task(const Policy& policy, const ReduceShape& shape, const RowCut& cut,
                          i64 token, i64 first) {
    const Target target = policy.target(token);
    if (target.row == nullptr) return;
    SourceList<Policy, Summer::kHasSteps> sources(policy, token, shape.sources);
    const i64 end = first + cut.task_columns < shape.width ? first + cut.task_columns : shape.width;
    ST_NO_UNROLL
    for (; first < end; first += cut.piece_columns) {
      const Piece piece{first, end - first < cut.piece_columns ? static_cast<int>(end - first)
                                                               : cut.piece_columns};
      if (sources.rewind()) {
        summer_.sum(sources, piece, target);
      } else {
        store_zeros(target, piece, !Summer::kHasSteps);
      }
    }
  }

  Summer summer_;
};

}  // namespace sparsetile::moe
