// A task's keys are summed a segment at a time, and the segments are merged in order. When tasks
// are few, threads share out their segments instead. Tiles and segments lie at fixed positions, so
// neither the thread count nor the other rows of the call can change a bit.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "attention/cpu_keys.h"
#include "attention/cpu_masks.h"
#include "core/errors.h"
#include "cpu/threads.h"
#include "cpu/totals.h"

namespace sparsetile::attn {
namespace {

constexpr std::int64_t kSegmentKeys = 2048;

void store(const Problem& problem, const cpu::Kernels& kernels, const Task& task,
           const cpu::Totals& totals) {
  for (int row = 0; row < task.rows(); ++row) {
    const cpu::Sums sums = totals.sums(row);
    const cpu::Normalised result = cpu::normalise(sums, cpu::sink_of(problem.sink, task.head(row)));
    cpu::store_row(kernels, sums.numerators, result.factor, cpu::RowFormat::of(problem.out),
                   cpu::address_of(problem.out, task.offset(problem.out, row)));
    static_cast<float*>(problem.lse.data)[task.offset(problem.lse, row)] = result.lse;
  }
}

/// One thread's buffers.
class Worker {
 public:
  Worker(const Problem& problem, const cpu::Kernels& kernels, int max_rows)
      : problem_(problem),
        kernels_(kernels),
        attention_(kernels, {.query = cpu::RowFormat::of(problem.q),
                             .value_dim = problem.value_dim(),
                             .max_heads = max_rows,
                             .separate_values = true}),
        masks_(problem),
        rows_{KeyRows(problem), KeyRows(problem)} {
    if (problem.score != nullptr) score_.emplace(*problem.score);
  }

  void run(const Task& task) {
    sum(task, 0, task.sequence.keys, totals_);
    store(problem_, kernels_, task, totals_);
  }

  /// Over the keys from `begin`, where a segment starts, to `end`.
  void sum(const Task& task, std::int64_t begin, std::int64_t end, cpu::Totals& totals) {
    totals.reset(task.rows(), problem_.value_dim());
    masks_.start(task, begin, end);
    KeyRows* rows = rows_.data();
    KeyRows* upcoming = rows + 1;
    KeyTile tile = find_tile(task, begin, *rows);
    if (tile.listed == 0) return;
    cpu::Prefetcher(rows->all(), rows->row_bytes(), 1).finish();
    attention_.set_queries(addresses(task, problem_.q));
    while (tile.listed != 0) {
      attention_.clear();
      const std::int64_t segment = tile.first / kSegmentKeys;
      while (tile.listed != 0 && tile.first / kSegmentKeys == segment) {
        const KeyTile next = find_tile(task, tile.first + cpu::kTileKeys, *upcoming);
        const bool last = next.listed == 0;
        add_tile(task, tile, *rows, last ? addresses(task, problem_.out) : upcoming->all());
        tile = next;
        std::swap(rows, upcoming);
      }
      totals.merge(kernels_, attention_);
    }
  }

 private:
  cpu::Rows addresses(const Task& task, const Tensor& tensor) {
    for (int row = 0; row < task.rows(); ++row) {
      addresses_[row] = cpu::address_of(tensor, task.offset(tensor, row));
    }
    return cpu::Rows(addresses_).first(task.rows());
  }

  KeyTile find_tile(const Task& task, std::int64_t from, KeyRows& rows) const {
    const KeyTile tile = masks_.next_tile(from);
    if (tile.listed == 0) {
      rows.clear();
    } else {
      const auto [begin, end] = cpu::extent_of(tile.listed);
      rows.locate(task, tile.first + begin, end - begin);
    }
    return tile;
  }

  void add_tile(const Task& task, const KeyTile& tile, const KeyRows& rows, cpu::Rows upcoming) {
    const int skipped = cpu::extent_of(tile.listed).begin;
    const std::span<cpu::KeySet> visible = masks_.visible(tile);
    cpu::KeySet seen = 0;
    for (cpu::KeySet& keys : visible) seen |= keys >>= skipped;
    if (seen == 0) return;
    cpu::Rescore rescore;
    if (score_) rescore = [&](const auto& part) { apply_score(task, tile.first + skipped, part); };
    attention_.add({.key_format = rows.key_format(),
                    .keys = rows.keys(),
                    .value_format = rows.value_format(),
                    .values = rows.values(),
                    .scale = problem_.scale,
                    .softcap = problem_.softcap,
                    .rescore = score_ ? &rescore : nullptr,
                    .visible = visible,
                    .upcoming = upcoming,
                    .upcoming_bytes = rows.row_bytes()});
  }

  // Every `task.heads`th row of the part belongs to the same head.
  void apply_score(const Task& task, std::int64_t first_key, const cpu::TileLogits& part) {
    for (int i = 0; i < std::min(task.heads, part.heads); ++i) {
      const int row = part.first_head + i;
      score_->apply({.b = task.b,
                     .h = task.head(row),
                     .q = task.position() + row / task.heads,
                     .queries = ceil_div(part.heads - i, task.heads),
                     .kv = first_key + part.first_key,
                     .keys = part.keys},
                    {.data = part.logits + i * cpu::kTileKeys,
                     .query_stride = task.heads * cpu::kTileKeys,
                     .key_stride = 1});
    }
  }

  const Problem& problem_;
  const cpu::Kernels& kernels_;
  cpu::RowAttention attention_;
  Masks masks_;
  std::optional<mask::Evaluator> score_;
  std::array<KeyRows, 2> rows_;
  std::array<const void*, Tasks::kMaxRows> addresses_{};
  cpu::Totals totals_;
};

bool should_share_segments(const Problem& problem, const Tasks& tasks, int threads) {
  constexpr std::int64_t kTasksToBalance = 2;
  constexpr std::int64_t kMostFloats = 1 << 24;
  const std::int64_t segments = ceil_div(problem.keys(), kSegmentKeys);
  return threads > 1 && segments > 1 && tasks.count() < kTasksToBalance * threads &&
         tasks.count() * segments * tasks.max_rows() * problem.value_dim() <= kMostFloats;
}

void share_segments(const Problem& problem, const cpu::Kernels& kernels, const Tasks& tasks,
                    int threads) {
  const std::int64_t segments = ceil_div(problem.keys(), kSegmentKeys);
  std::vector<cpu::Totals> parts(tasks.count() * segments);
  const auto sum_part = [&](std::int64_t item, Worker& worker) {
    const std::int64_t begin = item % segments * kSegmentKeys;
    worker.sum(tasks[item / segments], begin, begin + kSegmentKeys, parts[item]);
  };
  cpu::parallel_for_with<Worker>(std::ssize(parts), threads, sum_part, problem, kernels,
                                 tasks.max_rows());
  cpu::parallel_for(tasks.count(), threads, [&](std::int64_t item, int /*worker*/) {
    cpu::Totals& totals = parts[item * segments];
    for (std::int64_t i = 1; i < segments; ++i) totals.merge(kernels, parts[item * segments + i]);
    store(problem, kernels, tasks[item], totals);
  });
}

}  // namespace

void run_on_cpu(const Problem& problem) {
  if (problem.paged())
    fail<Unsupported>("attention", "block_table is given, expected none on the CPU");
  const cpu::Kernels& kernels = cpu::current_kernels();
  const int threads = cpu::thread_count();
  const Tasks tasks(problem, threads);
  if (should_share_segments(problem, tasks, threads)) {
    return share_segments(problem, kernels, tasks, threads);
  }
  const auto run_task = [&](std::int64_t item, Worker& worker) { worker.run(tasks[item]); };
  cpu::parallel_for_with<Worker>(tasks.count(), threads, run_task, problem, kernels,
                                 tasks.max_rows());
}

}  // namespace sparsetile::attn
