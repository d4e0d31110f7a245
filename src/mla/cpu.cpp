// A task is a block of the heads of one query and group. Its keys are summed a segment at a time,
// and the segments are merged in order. When tasks are few, threads share out their segments
// instead; the arithmetic is the same, so neither the thread count nor the rest of the batch can
// change a bit.

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <vector>

#include "cpu/attention.h"
#include "cpu/threads.h"
#include "cpu/totals.h"
#include "mla/cpu_keys.h"
#include "pages/codec.h"

namespace sparsetile::mla {
namespace {

using cpu::Rows;
using cpu::Totals;

struct Task {
  Query query;
  std::int64_t first_head;
  int heads;

  /// Where a head of this query starts in a tensor shaped [B, S, H, ...].
  std::int64_t offset(const Tensor& tensor, std::int64_t head) const {
    return query.batch * tensor.strides[0] + query.row * tensor.strides[1] +
           head * tensor.strides[2];
  }
};

class Tasks {
 public:
  explicit Tasks(const Problem& problem)
      : problem_(problem), blocks_(ceil_div<std::int64_t>(problem.group_heads(), cpu::kTileHeads)) {
    if (problem.q_starts) ragged_.emplace(*problem.q_starts, problem.queries());
  }

  std::int64_t count() const {
    return problem_.batch() * problem_.queries() * problem_.groups() * blocks_;
  }

  int block_heads() const {
    constexpr std::int64_t kVectorHeads = 4;
    const std::int64_t heads = problem_.group_heads();
    return static_cast<int>(std::min(heads, round_up(ceil_div(heads, blocks_), kVectorHeads)));
  }

  Task operator[](std::int64_t item) const {
    const std::int64_t list = item / blocks_;
    const std::int64_t head = item % blocks_ * block_heads();
    // Queries vary faster than groups, since neighbouring queries pick from the same rows.
    const std::int64_t row = list % problem_.queries();
    const std::int64_t group = list / problem_.queries() % problem_.groups();
    const std::int64_t batch = list / problem_.queries() / problem_.groups();
    return {.query = {batch, row, group,
                      ragged_ ? ragged_->place(row) : RowPlace{batch, row, problem_.queries()}},
            .first_head = group * problem_.group_heads() + head,
            .heads = static_cast<int>(
                std::min<std::int64_t>(block_heads(), problem_.group_heads() - head))};
  }

 private:
  const Problem& problem_;
  std::int64_t blocks_;
  std::optional<RaggedRows> ragged_;
};

std::vector<const Source*> sources_of(const Problem& problem) {
  if (problem.extra) return {&problem.source, &*problem.extra};
  return {&problem.source};
}

void store(const Problem& problem, const cpu::Kernels& kernels, const Task& task,
           const Totals& totals) {
  for (int i = 0; i < task.heads; ++i) {
    const std::int64_t head = task.first_head + i;
    const cpu::Sums sums = totals.sums(i);
    auto [factor, lse, lse_of_keys] = cpu::normalise(sums, cpu::sink_of(problem.sink, head));
    if (problem.lse_convention != LseConvention::kStandard) {
      lse = sums.denominator == 0 ? std::numeric_limits<float>::infinity() : lse_of_keys;
    }
    const Tensor& out = problem.out;
    cpu::store_row(kernels, sums.numerators, factor, cpu::RowFormat::of(out),
                   cpu::address_of(out, task.offset(out, head)));
    static_cast<float*>(problem.lse.data)[task.offset(problem.lse, head)] = lse;
    if (const auto& max_logits = problem.max_logits) {
      static_cast<float*>(max_logits->data)[task.offset(*max_logits, head)] = sums.max;
    }
  }
}

/// One thread's buffers.
class Worker {
 public:
  Worker(const Problem& problem, const cpu::Kernels& kernels, int block_heads)
      : problem_(problem),
        kernels_(kernels),
        sources_(sources_of(problem)),
        attention_(kernels, {.query = cpu::RowFormat::of(problem.q),
                             .value_dim = problem.value_dim(),
                             .max_heads = block_heads}),
        decoded_(cpu::kTileKeys * ceil_div<std::int64_t>(problem.head_dim(), 2)) {}

  void run(const Task& task) {
    start(task, totals_);
    for (const Source* source : sources_) {
      const KeyList list(problem_, *source, task.query);
      add_segments(list, 0, list.segments(), totals_);
    }
    store(problem_, kernels_, task, totals_);
  }

  void run_segment(const Task& task, const Source& source, std::int64_t segment, Totals& totals) {
    start(task, totals);
    add_segments(KeyList(problem_, source, task.query), segment, segment + 1, totals);
  }

 private:
  void start(const Task& task, Totals& totals) {
    std::array<const void*, cpu::kTileHeads> queries{};
    for (int i = 0; i < task.heads; ++i) {
      queries[i] = cpu::address_of(problem_.q, task.offset(problem_.q, task.first_head + i));
    }
    if (task.query.place) attention_.set_queries(Rows(queries).first(task.heads));
    totals.reset(task.heads, problem_.value_dim());
  }

  void add_segments(const KeyList& list, std::int64_t first, std::int64_t last, Totals& totals) {
    // All are listed first, so that the fetching runs on from one into the next.
    keys_.rows.clear();
    keys_.scales.clear();
    std::array<std::size_t, KeyList::kMaxSegments + 1> starts{};
    for (std::int64_t segment = first; segment < last; ++segment) {
      list.append(segment, keys_);
      starts[segment + 1] = keys_.rows.size();
    }
    cpu::Prefetcher(tile_at(0, keys_.rows.size()), row_bytes(list.source()), 1).finish();
    for (std::int64_t segment = first; segment < last; ++segment) {
      const std::size_t end = starts[segment + 1];
      if (starts[segment] == end) continue;
      attention_.clear();
      for (std::size_t key = starts[segment]; key < end; key += cpu::kTileKeys) {
        add_tile(list.source(), key, end);
      }
      totals.merge(kernels_, attention_);
    }
  }

  Rows tile_at(std::size_t first, std::size_t end) const {
    return Rows(keys_.rows).subspan(first, std::min<std::size_t>(cpu::kTileKeys, end - first));
  }

  /// Of the rows as they are multiplied: after decoding, for FP8 pages.
  static cpu::RowFormat row_format(const Source& source) {
    const pages::Layout* layout = source.pages();
    if (layout == nullptr) return cpu::RowFormat::of(*source.tensor());
    const bool plain = layout->format == PageFormat::kPlain;
    return {layout->dtype, layout->width,
            plain ? layout->column_stride / size_of(layout->dtype) : 1};
  }

  static std::int64_t row_bytes(const Source& source) {
    if (source.format() != PageFormat::kPlain) return pages::fp8_format(source.format()).row_bytes;
    return row_format(source).contiguous_bytes();
  }

  void add_tile(const Source& source, std::size_t first, std::size_t end) {
    Rows tile = tile_at(first, end);
    const std::size_t next = first + tile.size();
    const Rows upcoming = tile_at(next, keys_.rows.size());
    std::array<const void*, cpu::kTileKeys> decoded{};
    if (source.format() != PageFormat::kPlain) {
      const pages::Fp8Format format = pages::fp8_format(source.format());
      for (std::size_t key = 0; key < tile.size(); ++key) {
        if (format.trailer_bytes > 0 && key < upcoming.size()) {
          __builtin_prefetch(keys_.scales[next + key], 0, 2);
        }
        auto* to = reinterpret_cast<std::uint16_t*>(decoded_.data()) + key * format.width;
        pages::decode_row(kernels_, format, static_cast<const std::byte*>(tile[key]),
                          keys_.scales[first + key], to);
        decoded[key] = to;
      }
      tile = Rows(decoded).first(tile.size());
    }
    attention_.add({.key_format = row_format(source),
                    .keys = tile,
                    .scale = problem_.scale,
                    .upcoming = upcoming,
                    .upcoming_bytes = row_bytes(source)});
  }

  const Problem& problem_;
  const cpu::Kernels& kernels_;
  std::vector<const Source*> sources_;
  cpu::RowAttention attention_;
  cpu::AlignedFloats decoded_;  // a tile of bfloat16 rows
  KeyAddresses keys_;
  Totals totals_;
};

class Runner {
 public:
  explicit Runner(const Problem& problem) : problem_(problem), tasks_(problem) {}

  void run() {
    constexpr int kTasksToBalance = 2;
    if (threads_ > 1 && tasks_.count() < kTasksToBalance * threads_) return share_segments();
    cpu::parallel_for(tasks_.count(), threads_,
                      [&](std::int64_t item, int index) { worker(index).run(tasks_[item]); });
  }

 private:
  struct Piece {
    std::int64_t task;
    const Source* source;
    std::int64_t segment;
    Totals totals{};
  };

  // Each thread makes its own buffers, so that they lie in memory near it.
  Worker& worker(int index) {
    std::optional<Worker>& worker = workers_[index];
    return worker ? *worker : worker.emplace(problem_, kernels_, tasks_.block_heads());
  }

  void share_segments() {
    std::vector<Piece> pieces;
    std::vector<std::size_t> task_starts{0};
    for (std::int64_t item = 0; item < tasks_.count(); ++item) {
      const Task task = tasks_[item];
      for (const Source* source : sources_of(problem_)) {
        const std::int64_t segments = KeyList(problem_, *source, task.query).segments();
        for (std::int64_t i = 0; i < segments; ++i) pieces.push_back({item, source, i});
      }
      task_starts.push_back(pieces.size());
    }
    cpu::parallel_for(std::ssize(pieces), threads_, [&](std::int64_t item, int index) {
      Piece& piece = pieces[item];
      worker(index).run_segment(tasks_[piece.task], *piece.source, piece.segment, piece.totals);
    });
    cpu::parallel_for(tasks_.count(), threads_, [&](std::int64_t item, int /*index*/) {
      const Task task = tasks_[item];
      Totals totals;
      totals.reset(task.heads, problem_.value_dim());
      for (std::size_t i = task_starts[item]; i < task_starts[item + 1]; ++i) {
        totals.merge(kernels_, pieces[i].totals);
      }
      store(problem_, kernels_, task, totals);
    });
  }

  const Problem& problem_;
  const cpu::Kernels& kernels_ = cpu::current_kernels();
  int threads_ = cpu::thread_count();
  Tasks tasks_;
  std::vector<std::optional<Worker>> workers_ = std::vector<std::optional<Worker>>(threads_);
};

}  // namespace

void run_on_cpu(const Problem& problem) { Runner(problem).run(); }

}  // namespace sparsetile::mla
