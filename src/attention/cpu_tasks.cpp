#include "attention/cpu_tasks.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "cpu/kernels.h"

namespace sparsetile::attn {
namespace {

std::vector<mask::Sequence> with_padding(const Problem& problem) {
  std::vector<mask::Sequence> all = mask::sequences(problem.batch);
  if (!problem.ragged()) return all;
  const std::int64_t begin = all.empty() ? 0 : all.front().q_begin;
  const std::int64_t end = all.empty() ? 0 : all.back().q_begin + all.back().queries;
  all.push_back({.q_begin = 0, .queries = begin});
  all.push_back({.q_begin = end, .queries = problem.queries() - end});
  return all;
}

int heads_per_task(const Problem& problem) {
  if (problem.has_blocks() && problem.blocks.head_stride != 0) return 1;
  const std::int64_t group = problem.group_heads();
  return static_cast<int>(ceil_div(group, ceil_div<std::int64_t>(group, Tasks::kMaxRows)));
}

}  // namespace

// A task converts each key once, so tasks are large unless threads would stand idle.
Tasks::Tasks(const Problem& problem, int threads)
    : problem_(problem),
      sequences_(with_padding(problem)),
      heads_(heads_per_task(problem)),
      queries_(static_cast<int>(std::bit_floor<unsigned>(kMaxRows / heads_))) {
  constexpr int kTasksPerThread = 4;
  if (problem.has_blocks()) queries_ = std::min(queries_, 1 << problem.blocks.row_shift);
  while (queries_ / 2 >= problem.queries()) queries_ /= 2;
  number();
  while (threads > 1 && count() < std::int64_t{kTasksPerThread} * threads && queries_ > 1 &&
         max_rows() > cpu::kTileHeads) {
    queries_ /= 2;
    number();
  }
}

std::int64_t Tasks::most_keys() const {
  return std::ranges::max(sequences_, {}, &mask::Sequence::keys).keys;
}

std::int64_t Tasks::head_blocks() const {
  return ceil_div<std::int64_t>(problem_.group_heads(), heads_);
}

void Tasks::number() {
  ends_.clear();
  std::int64_t end = 0;
  for (const mask::Sequence& sequence : sequences_) {
    end += ceil_div<std::int64_t>(sequence.queries, queries_) * head_blocks() * problem_.kv_heads();
    ends_.push_back(end);
  }
}

// Threads share one head's keys at a time. Late queries go first, as they tend to see the most.
Task Tasks::operator[](std::int64_t item) const {
  const std::int64_t b = std::ranges::upper_bound(ends_, item) - ends_.begin();
  const mask::Sequence& sequence = sequences_[b];
  const std::int64_t place = ends_[b] - 1 - item;
  const std::int64_t query_blocks = ceil_div<std::int64_t>(sequence.queries, queries_);
  const std::int64_t head = place % head_blocks() * heads_;
  const std::int64_t query = place / head_blocks() % query_blocks * queries_;
  const std::int64_t kv_head = place / head_blocks() / query_blocks;
  return {.b = b,
          .sequence = sequence,
          .batch = problem_.ragged() ? 0 : b,
          .first_query = query,
          .queries = static_cast<int>(std::min<std::int64_t>(queries_, sequence.queries - query)),
          .kv_head = kv_head,
          .first_head = kv_head * problem_.group_heads() + head,
          .heads = static_cast<int>(std::min<std::int64_t>(heads_, problem_.group_heads() - head))};
}

}  // namespace sparsetile::attn
