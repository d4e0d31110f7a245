// A task's keys are summed a segment at a time, and the segments are merged in order. Threads
// share out the segments of a task that is long among the rest. Tiles and segments lie at fixed
// positions, so neither the thread count nor the other rows of the call can change a bit.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "attention/cpu_keys.h"
#include "attention/cpu_masks.h"
#include "cpu/threads.h"
#include "cpu/totals.h"

namespace sparsetile::attn {
namespace {

constexpr std::int64_t kSegmentKeys = 2048;

float scale_of(const std::optional<Tensor>& scales, const Task& task) {
  return scales ? load_float(scales->data, scales->dtype, task.kv_head * scales->strides[0]) : 1;
}

void store(const Problem& problem, const cpu::Kernels& kernels, const Task& task,
           const cpu::Totals& totals) {
  const float v_scale = scale_of(problem.v_scale, task);
  for (int row = 0; row < task.rows(); ++row) {
    const cpu::Sums sums = totals.sums(row);
    const cpu::Normalised result = cpu::normalise(sums, cpu::sink_of(problem.sink, task.head(row)));
    cpu::store_row(kernels, sums.numerators, result.factor * v_scale,
                   cpu::RowFormat::of(problem.out),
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
    if (problem.rotation) rotated_.emplace(problem, kernels);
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
    attention_.add(
        {.key_format = rotated_ ? rotated_->format() : rows.key_format(),
         .keys = rotated_ ? rotated_->rotate(task, tile.first + skipped, rows) : rows.keys(),
         .value_format = rows.value_format(),
         .values = rows.values(),
         .scale = problem_.scale * scale_of(problem_.k_scale, task),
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
  std::optional<RotatedKeys> rotated_;
  std::array<const void*, Tasks::kMaxRows> addresses_{};
  cpu::Totals totals_;
};

/// In proportion to a task's time. Reading a key takes as long as several rows' products with it.
double cost_of(const Problem& problem, const Task& task) {
  constexpr int kRowsPerRead = 8;
  std::int64_t keys = task.sequence.keys;
  if (problem.window != 0) keys = std::min(keys, problem.window + task.queries);
  return static_cast<double>(keys) * (kRowsPerRead + task.rows());
}

/// The tasks that would keep other threads waiting, with a part for each of their segments.
class LongTasks {
 public:
  LongTasks(const Problem& problem, const Tasks& tasks, int threads) {
    constexpr int kTasksToBalance = 2;
    constexpr std::int64_t kMostFloats = 1 << 24;
    if (threads == 1 || tasks.most_keys() <= kSegmentKeys) return;
    double total = 0;
    for (std::int64_t item = 0; item < tasks.count(); ++item)
      total += cost_of(problem, tasks[item]);
    std::int64_t floats = 0;
    for (std::int64_t item = 0; item < tasks.count(); ++item) {
      const Task task = tasks[item];
      const std::int64_t segments = ceil_div(task.sequence.keys, kSegmentKeys);
      if (segments < 2 || cost_of(problem, task) * kTasksToBalance * threads <= total) continue;
      floats += segments * task.rows() * problem.value_dim();
      if (floats > kMostFloats) break;
      items_.push_back(item);
      starts_.push_back(starts_.back() + segments);
    }
    parts_.resize(starts_.back());
  }

  std::int64_t count() const { return std::ssize(items_); }
  std::int64_t parts() const { return starts_.back(); }
  bool has(std::int64_t item) const { return std::ranges::binary_search(items_, item); }

  void sum(const Tasks& tasks, std::int64_t part, Worker& worker) {
    const auto i = std::ranges::upper_bound(starts_, part) - starts_.begin() - 1;
    const std::int64_t begin = (part - starts_[i]) * kSegmentKeys;
    worker.sum(tasks[items_[i]], begin, begin + kSegmentKeys, parts_[part]);
  }

  void finish(const Problem& problem, const cpu::Kernels& kernels, const Tasks& tasks,
              std::int64_t i) {
    cpu::Totals& totals = parts_[starts_[i]];
    for (std::int64_t part = starts_[i] + 1; part < starts_[i + 1]; ++part) {
      totals.merge(kernels, parts_[part]);
    }
    store(problem, kernels, tasks[items_[i]], totals);
  }

 private:
  std::vector<std::int64_t> items_;
  /// Of each one's parts.
  std::vector<std::int64_t> starts_{0};
  std::vector<cpu::Totals> parts_;
};

}  // namespace

void run_on_cpu(const Problem& problem) {
  const cpu::Kernels& kernels = cpu::current_kernels();
  const int threads = cpu::thread_count();
  const Tasks tasks(problem, threads);
  LongTasks long_tasks(problem, tasks, threads);
  const auto run = [&](std::int64_t item, Worker& worker) {
    if (item >= tasks.count()) {
      long_tasks.sum(tasks, item - tasks.count(), worker);
    } else if (!long_tasks.has(item)) {
      worker.run(tasks[item]);
    }
  };
  cpu::parallel_for_with<Worker>(tasks.count() + long_tasks.parts(), threads, run, problem, kernels,
                                 tasks.max_rows());
  if (long_tasks.count() == 0) return;
  cpu::parallel_for(long_tasks.count(), threads, [&](std::int64_t i, int /*worker*/) {
    long_tasks.finish(problem, kernels, tasks, i);
  });
}

}  // namespace sparsetile::attn
