#pragma once

// The loop that sums each token's rows; reduce.h has its policies and its arithmetic.
//
// Warps work alone: there is no block barrier and no scratch in global memory. A row is cut into
// equal pieces whose sums fit a warp's registers. A task is one token, or with few tokens a share
// of its pieces, and the tasks are dealt to the workers in turn.

#include "moe/kernels/reduce_plain.cuh"
#include "moe/kernels/reduce_staged.cuh"

namespace sparsetile::moe {

/// A place among all that share a loop: a warp's, or that of a block's `warps` together.
struct Worker {
  int index;
  int count;
  /// For a block: a word of shared memory, zero at first, by which its warps take tasks as they
  /// come free. That evens out tokens with many sources and with few.
  u32* turns = nullptr;
  int warps = 1;
};

template <Half kType, ReducePath kPath>
struct SummerOf {
  using Type = StagedSummer<kType, kPath == ReducePath::kStaged>;
};
template <Half kType>
struct SummerOf<kType, ReducePath::kVectors> {
  using Type = PlainSummer<VectorColumns<kType>, 3>;
};
template <Half kType>
struct SummerOf<kType, ReducePath::kElements> {
  using Type = PlainSummer<SingleColumns<kType>, 1>;
};

/// How a row is cut. Rows have at most 2^31 columns.
struct RowCut {
  u32 piece_columns;
  u32 tasks;
  u32 task_columns;
};

template <int kMostColumns>
ST_DEVICE RowCut cut_row(const ReduceShape& shape, int warps) {
  // Pieces start on the 128-byte lines of an aligned row.
  constexpr u32 kLineColumns = 64;
  // Each task looks its token up again, so no more are made than keep the warps even.
  constexpr u32 kTasksAWarp = 16;
  const auto lines = static_cast<u32>(ceil_div<i64>(shape.width, kLineColumns));
  const u32 pieces = ceil_div(lines, kMostColumns / kLineColumns);
  const u32 piece_columns = ceil_div(lines, pieces) * kLineColumns;
  const u32 wanted = kTasksAWarp * warps;
  const u32 shares = shape.tokens >= wanted ? 1 : ceil_div(wanted, static_cast<u32>(shape.tokens));
  const u32 task_pieces = ceil_div(pieces, shares);
  return {piece_columns, ceil_div(pieces, task_pieces), task_pieces * piece_columns};
}

ST_DEVICE bool is_late(const ReduceShape& shape, i64 token) {
  // About half of an H100's L2. With 16 MiB the gain is a fifth less, and with 40 little is left.
  constexpr i64 kLateResultBytes = 24 << 20;
  return (shape.tokens - token) * shape.width <= kLateResultBytes / i64{sizeof(u16)};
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
template <Half kType, ReducePath kPath>
class RowReducer {
  using Summer = typename SummerOf<kType, kPath>::Type;

 public:
  /// `shared` has `reduce_warp_bytes(kPath)` bytes for this warp alone.
  ST_DEVICE explicit RowReducer(u8* shared) : summer_(shared) {}

  /// The sources are complete before the call, and this warp's results after it. All lanes call
  /// `policy.target`, and one lane `policy.source`.
  template <class Policy>
  ST_DEVICE void run(const Policy& policy, const ReduceShape& shape, const Worker& worker) {
    if (shape.tokens <= 0 || shape.width <= 0) return;
    const RowCut cut = cut_row<Summer::kColumns>(shape, worker.count * worker.warps);
    summer_.begin(shape.start);
    ST_NO_UNROLL
    for (u32 turn = 0;; ++turn) {
      if (worker.turns != nullptr) {
        turn = device::uniform(device::lane_index() == 0 ? ptx::atomic_add(worker.turns, 1) : 0);
      }
      const i64 task = i64{turn} * worker.count + worker.index;
      if (task >= shape.tokens * cut.tasks) break;
      // Rows are shared out only when tasks are few.
      const i64 token = cut.tasks == 1 ? task : static_cast<u32>(task) / cut.tasks;
      const auto share = static_cast<u32>(task - token * cut.tasks);
      run_task(policy, shape, cut, token, share * cut.task_columns);
    }
    summer_.end();
  }

 private:
  template <class Policy>
  ST_DEVICE void run_task(const Policy& policy, const ReduceShape& shape, const RowCut& cut,
                          i64 token, u32 first) {
    const Target target = policy.target(token);
    if (target.row == nullptr) return;
    SourceList<Policy, Summer::kHasSteps> sources(policy, token, shape.sources);
    const u32 rest = static_cast<u32>(shape.width) - first;
    u32 left = rest < cut.task_columns ? rest : cut.task_columns;
    ST_NO_UNROLL
    do {
      const u32 columns = left < cut.piece_columns ? left : cut.piece_columns;
      const Piece piece{first, static_cast<int>(columns), is_late(shape, token)};
      if (sources.rewind()) {
        summer_.sum(sources, piece, target);
      } else {
        store_zeros(target, piece, !Summer::kHasSteps);
      }
      first += columns;
      left -= columns;
    } while (left != 0);
  }

  Summer summer_;
};

}  // namespace sparsetile::moe
