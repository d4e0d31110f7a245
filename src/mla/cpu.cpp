// A task is a block of the heads of one query and group, over that query's whole list. No sum
// crosses tasks, so neither the thread count nor the rest of the batch can change a bit.

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "cpu/attention.h"
#include "cpu/threads.h"
#include "mla/problem.h"

namespace sparsetile::mla {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Task {
  std::int64_t batch;
  std::int64_t query;
  std::int64_t group;
  std::int64_t first_head;
  int heads;

  /// Where entry `inner` of this query starts in a tensor shaped [B, S, inner, ...].
  std::int64_t offset(const Tensor& tensor, std::int64_t inner) const {
    return batch * tensor.strides[0] + query * tensor.strides[1] + inner * tensor.strides[2];
  }
};

std::int64_t list_count(const Problem& problem) {
  return problem.batch() * problem.queries() * problem.groups();
}

// Each block gathers the keys again, so blocks are large unless threads would stand idle.
int heads_per_task(const Problem& problem, int threads) {
  constexpr std::int64_t kFewestHeads = 4;
  const std::int64_t heads = problem.group_heads();
  const std::int64_t blocks = std::max(ceil_div<std::int64_t>(heads, cpu::kTileHeads),
                                       ceil_div<std::int64_t>(threads, list_count(problem)));
  return static_cast<int>(std::min(heads, round_up(ceil_div(heads, blocks), kFewestHeads)));
}

Task task_at(const Problem& problem, int block_heads, std::int64_t item) {
  const std::int64_t blocks = ceil_div<std::int64_t>(problem.group_heads(), block_heads);
  const std::int64_t list = item / blocks;
  const std::int64_t head = item % blocks * block_heads;
  // Queries vary faster than groups, since neighbouring queries pick from the same rows.
  const std::int64_t group = list / problem.queries() % problem.groups();
  return {
      .batch = list / problem.queries() / problem.groups(),
      .query = list % problem.queries(),
      .group = group,
      .first_head = group * problem.group_heads() + head,
      .heads = static_cast<int>(std::min<std::int64_t>(block_heads, problem.group_heads() - head))};
}

// The query sees the rows below this one.
std::int64_t visible_rows(const Problem& problem, const Task& task) {
  if (!problem.causal) return problem.keys();
  std::int64_t offset = problem.q_offset;
  if (const auto& offsets = problem.q_offsets) {
    offset = load_integer(offsets->data, offsets->dtype, task.batch * offsets->strides[0]);
  }
  const std::int64_t position = std::clamp(offset, -kMaxPosition, kMaxPosition) + task.query;
  return std::clamp<std::int64_t>((position + 1) / problem.kv_stride, 0, problem.keys());
}

std::int64_t list_length(const Problem& problem, const Task& task) {
  const auto& lengths = problem.lengths;
  if (!lengths) return problem.picks();
  const std::int64_t at = task.batch * lengths->strides[0] + task.query * lengths->strides[1];
  return std::clamp<std::int64_t>(load_integer(lengths->data, lengths->dtype, at), 0,
                                  problem.picks());
}

void list_present_rows(const Problem& problem, const Task& task, std::vector<const void*>& rows) {
  const Tensor& indices = problem.indices;
  const Tensor& kv = problem.kv;
  const std::int64_t visible = visible_rows(problem, task);
  const std::int64_t length = list_length(problem, task);
  const std::int64_t list = task.offset(indices, task.group);
  const std::int64_t keys = task.batch * kv.strides[0] + task.group * kv.strides[2];
  rows.clear();
  for (std::int64_t pick = 0; pick < length; ++pick) {
    const std::int64_t row =
        load_integer(indices.data, indices.dtype, list + pick * indices.strides[3]);
    if (row >= 0 && row < visible) rows.push_back(cpu::address_of(kv, keys + row * kv.strides[1]));
  }
}

struct Normalised {
  float factor;  // turns the numerators into `out`
  float lse;
};

Normalised normalise(const cpu::RowAttention::Sums& sums, double sink, LseConvention convention) {
  const bool standard = convention == LseConvention::kStandard;
  if (sums.denominator == 0) {
    return {.factor = 0, .lse = standard ? static_cast<float>(sink) : kInfinity};
  }
  const double of_keys = sums.max + std::log(double{sums.denominator});
  const double with_sink =
      std::max(of_keys, sink) + std::log1p(std::exp(-std::abs(of_keys - sink)));
  return {.factor = static_cast<float>(1 / (sums.denominator + std::exp(sink - sums.max))),
          .lse = static_cast<float>(standard ? with_sink : of_keys)};
}

/// One thread's buffers.
class Worker {
 public:
  Worker(const Problem& problem, const cpu::Kernels& kernels, int block_heads)
      : problem_(problem),
        kernels_(kernels),
        attention_(kernels, {.query = cpu::RowFormat::of(problem.q),
                             .key = cpu::RowFormat::of(problem.kv),
                             .value_dim = problem.value_dim(),
                             .max_heads = block_heads}) {}

  void run(const Task& task) {
    list_present_rows(problem_, task, rows_);
    queries_.clear();
    for (int i = 0; i < task.heads; ++i) {
      queries_.push_back(cpu::address_of(problem_.q, task.offset(problem_.q, task.first_head + i)));
    }
    attention_.attend(queries_, rows_, problem_.scale);
    for (int i = 0; i < task.heads; ++i) store(task, task.first_head + i, attention_.sums(i));
  }

 private:
  void store(const Task& task, std::int64_t head, const cpu::RowAttention::Sums& sums) const {
    const auto& sinks = problem_.sink;
    const float sink =
        sinks ? load_float(sinks->data, sinks->dtype, head * sinks->strides[0]) : -kInfinity;
    const auto [factor, lse] = normalise(sums, sink, problem_.lse_convention);
    const Tensor& out = problem_.out;
    cpu::store_row(kernels_, sums.numerators, factor, cpu::RowFormat::of(out),
                   cpu::address_of(out, task.offset(out, head)));
    static_cast<float*>(problem_.lse.data)[task.offset(problem_.lse, head)] = lse;
    if (const auto& max_logits = problem_.max_logits) {
      static_cast<float*>(max_logits->data)[task.offset(*max_logits, head)] = sums.max;
    }
  }

  const Problem& problem_;
  const cpu::Kernels& kernels_;
  cpu::RowAttention attention_;
  std::vector<const void*> queries_;
  std::vector<const void*> rows_;
};

}  // namespace

void run_on_cpu(const Problem& problem) {
  const cpu::Kernels& kernels = cpu::current_kernels();
  const int threads = cpu::thread_count();
  const int block_heads = heads_per_task(problem, threads);
  const std::int64_t tasks =
      list_count(problem) * ceil_div<std::int64_t>(problem.group_heads(), block_heads);
  // Each thread makes its own buffers, so that they lie in memory near it.
  std::vector<std::optional<Worker>> workers(threads);
  cpu::parallel_for(tasks, threads, [&](std::int64_t item, int index) {
    std::optional<Worker>& worker = workers[index];
    if (!worker) worker.emplace(problem, kernels, block_heads);
    worker->run(task_at(problem, block_heads, item));
  });
}

}  // namespace sparsetile::mla
