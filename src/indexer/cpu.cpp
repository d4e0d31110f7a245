// A task is a block of rows over a segment of their columns. Scores flow from a source, which
// computes or reads them, straight into the result or into a selector: no row of them is stored.

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "core/ragged.h"
#include "cpu/threads.h"
#include "indexer/cpu_scorer.h"
#include "indexer/cpu_selector.h"

namespace sparsetile::indexer {
namespace {

constexpr int kMaxBlockRows = 16;
constexpr std::int64_t kTasksPerThread = 4;
// For the threads' buffers, and again for the picks of segments.
constexpr std::int64_t kBudget = kMaxScratchBytes / 3;

/// The source of `top_k`'s scores.
class Reader {
 public:
  Reader(const cpu::Kernels& kernels, const TopKProblem& problem, int /*max_rows*/)
      : kernels_(kernels), scores_(problem.scores) {}

  static std::int64_t bytes(const TopKProblem& /*problem*/, int /*max_rows*/) {
    return sizeof(Reader);
  }

  void scan(const RowBlock& block, std::span<const Columns> windows, const ScoreSink& sink) {
    cpu::RowFormat format = cpu::RowFormat::of(scores_);
    const bool in_place = format.dtype == DType::kFloat32 && format.step == 1;
    for (int row = 0; row < block.rows; ++row) {
      const std::int64_t offset = row_offset(scores_, block.first + row);
      for (std::int64_t at = windows[row].begin; at < windows[row].end; at += format.size) {
        format.size = std::min(windows[row].end - at, std::ssize(widened_));
        const void* from = cpu::address_of(scores_, offset + at * format.step);
        if (!in_place) cpu::load_row(kernels_, format, from, widened_.data());
        const float* scores = in_place ? static_cast<const float*>(from) : widened_.data();
        sink(row, at, std::span(scores, format.size));
      }
    }
  }

 private:
  const cpu::Kernels& kernels_;
  const Tensor& scores_;
  std::array<float, 2048> widened_{};
};

/// The tasks of a call.
class Plan {
 public:
  /// Rows that are read have nothing to share, and are cheap.
  Plan(const TopKProblem& problem, int threads)
      : windows_(problem.windows),
        rows_(problem.scores.shape[0] * problem.scores.shape[1]),
        columns_(problem.scores.shape[2]),
        sequence_rows_(rows_) {
    split(threads, std::max<std::int64_t>(1 << 15, 8 * problem.picks.shape[2]),
          problem.picks.shape[2]);
  }

  /// `k` is 0 for plain scores.
  Plan(const Scoring& scoring, std::int64_t k, int threads)
      : windows_(scoring.windows),
        rows_(scoring.rows()),
        columns_(scoring.columns()),
        sequence_rows_(scoring.queries()) {
    if (scoring.q_starts) ragged_.emplace(*scoring.q_starts, rows_);
    block_rows_ = static_cast<int>(
        std::clamp<std::int64_t>(std::min(rows_ / threads, sequence_rows_), 1, kMaxBlockRows));
    while (block_rows_ > 1 && threads * bytes<Scorer>(scoring, k) > kBudget) block_rows_ /= 2;
    split(threads, 1024, k);
  }

  /// What one thread needs.
  template <class Source, class Input>
  std::int64_t bytes(const Input& input, std::int64_t k) const {
    return Source::bytes(input, block_rows_) + block_rows_ * RowSelector::bytes(k, columns_);
  }

  std::int64_t rows() const { return rows_; }
  std::int64_t columns() const { return columns_; }
  int block_rows() const { return block_rows_; }
  std::int64_t segments() const { return segments_; }
  std::int64_t tasks() const { return groups() * segments_; }

  /// Calls `visit(block, segment, windows)` for each block of a task, with the windows cut to the
  /// segment. Late rows go first, since theirs are the longest causal windows.
  template <class Visit>
  void for_each_block(std::int64_t task, const Visit& visit) const {
    const std::int64_t group = groups() - 1 - task / segments_;
    const std::int64_t segment = task % segments_;
    const std::int64_t end = std::min(rows_, (group + 1) * block_rows_);
    for (std::int64_t row = group * block_rows_; row < end;) {
      RowBlock block{.first = row, .rows = 0, .sequence = sequence_of(row)};
      std::array<Columns, kMaxBlockRows> windows;
      Columns all;
      for (; row < end && sequence_of(row) == block.sequence; ++row, ++block.rows) {
        windows[block.rows] = window(row);
        all = all.joined(windows[block.rows]);
      }
      const Columns part{.begin = all.begin + all.size() * segment / segments_,
                         .end = all.begin + all.size() * (segment + 1) / segments_};
      for (Columns& window : windows) window = window.within(part);
      visit(block, segment, std::span<const Columns>(windows).first(block.rows));
    }
  }

  Columns window(std::int64_t row) const {
    return sequence_of(row) == RowBlock::kPadding ? Columns{} : window_of(windows_, row, columns_);
  }

 private:
  std::int64_t groups() const { return ceil_div<std::int64_t>(rows_, block_rows_); }

  std::int64_t sequence_of(std::int64_t row) const {
    if (!ragged_) return row / sequence_rows_;
    const std::optional<RowPlace> place = ragged_->place(row);
    return place ? place->sequence : RowBlock::kPadding;
  }

  // Columns are split only where there are too few rows for the threads.
  void split(int threads, std::int64_t fewest_columns, std::int64_t k) {
    if (threads == 1) return;
    const std::int64_t affordable = kBudget / rows_ / RowSelector::bytes(k, columns_);
    segments_ = std::min(
        {ceil_div(kTasksPerThread * threads, groups()), columns_ / fewest_columns, affordable});
    segments_ = std::max<std::int64_t>(segments_, 1);
  }

  const Windows& windows_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t sequence_rows_;
  std::optional<RaggedRows> ragged_;
  int block_rows_ = 1;
  std::int64_t segments_ = 1;
};

void store_picks(RowSelector& selector, const Tensor& picks, std::int64_t row) {
  const std::span<const std::uint32_t> positions = selector.positions();
  auto* to = static_cast<std::int32_t*>(picks.data) + row_offset(picks, row);
  for (std::int64_t i = 0; i < picks.shape[2]; ++i) {
    to[i * picks.strides[2]] =
        i < std::ssize(positions) ? static_cast<std::int32_t>(positions[i]) : -1;
  }
}

/// One thread's buffers for a selection.
template <class Source>
struct Picker {
  template <class Input>
  Picker(const cpu::Kernels& kernels, const Input& input, const Plan& plan, std::int64_t k)
      : source(kernels, input, plan.block_rows()) {
    for (int row = 0; row < plan.block_rows(); ++row) {
      selectors.emplace_back(kernels, k, plan.columns());
    }
  }

  void scan(const RowBlock& block, std::span<const Columns> windows) {
    for (RowSelector& selector : selectors) selector.clear();
    source.scan(block, windows, [&](int row, std::int64_t column, std::span<const float> scores) {
      selectors[row].add(column, scores);
    });
  }

  Source source;
  std::vector<RowSelector> selectors;
};

template <class Source, class Input>
void pick(const Input& input, const Plan& plan, const Tensor& picks, int threads) {
  const cpu::Kernels& kernels = cpu::current_kernels();
  const std::int64_t k = picks.shape[2];
  const std::int64_t segments = plan.segments();
  threads = std::clamp(static_cast<int>(kBudget / plan.bytes<Source>(input, k)), 1, threads);
  std::vector<RowSelector::Picks> parts(segments > 1 ? plan.rows() * segments : 0);

  const auto run_task = [&](std::int64_t task, Picker<Source>& picker) {
    plan.for_each_block(task, [&](const RowBlock& block, std::int64_t segment, auto windows) {
      picker.scan(block, windows);
      for (int i = 0; i < block.rows; ++i) {
        if (segments == 1) {
          store_picks(picker.selectors[i], picks, block.first + i);
        } else {
          parts[(block.first + i) * segments + segment] = picker.selectors[i].picks();
        }
      }
    });
  };
  cpu::parallel_for_with<Picker<Source>>(plan.tasks(), threads, run_task, kernels, input, plan, k);
  if (segments == 1) return;

  const auto merge_row = [&](std::int64_t row, RowSelector& selector) {
    selector.clear();
    for (std::int64_t i = 0; i < segments; ++i) selector.add(parts[row * segments + i]);
    store_picks(selector, picks, row);
  };
  cpu::parallel_for_with<RowSelector>(plan.rows(), threads, merge_row, kernels, k, plan.columns());
}

void fill_outside(const Tensor& scores, std::int64_t row, const Columns& window) {
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  float* to = static_cast<float*>(scores.data) + row_offset(scores, row);
  const std::int64_t step = scores.strides[2];
  for (std::int64_t i = 0; i < window.begin; ++i) to[i * step] = kNone;
  for (std::int64_t i = window.begin + window.size(); i < scores.shape[2]; ++i)
    to[i * step] = kNone;
}

}  // namespace

void run_on_cpu(const ScoresProblem& problem) {
  const int threads = cpu::thread_count();
  const Plan plan(problem.scoring, 0, threads);
  const Tensor& result = problem.scores;
  const auto run_task = [&](std::int64_t task, Scorer& scorer) {
    plan.for_each_block(task, [&](const RowBlock& block, std::int64_t segment, auto windows) {
      for (int i = 0; problem.fill_outside && segment == 0 && i < block.rows; ++i) {
        fill_outside(result, block.first + i, plan.window(block.first + i));
      }
      scorer.scan(block, windows, [&](int row, std::int64_t column, std::span<const float> scores) {
        const std::int64_t step = result.strides[2];
        float* to = static_cast<float*>(result.data) + row_offset(result, block.first + row);
        for (std::int64_t i = 0; i < std::ssize(scores); ++i) to[(column + i) * step] = scores[i];
      });
    });
  };
  cpu::parallel_for_with<Scorer>(plan.tasks(), threads, run_task, cpu::current_kernels(),
                                 problem.scoring, plan.block_rows());
}

void run_on_cpu(const TopKProblem& problem) {
  const int threads = cpu::thread_count();
  pick<Reader>(problem, Plan(problem, threads), problem.picks, threads);
}

void run_on_cpu(const SelectProblem& problem) {
  const int threads = cpu::thread_count();
  const Plan plan(problem.scoring, problem.picks.shape[2], threads);
  pick<Scorer>(problem.scoring, plan, problem.picks, threads);
}

}  // namespace sparsetile::indexer
