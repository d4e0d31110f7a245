// index_scores, top_k and select_tokens: check the arguments, and pick the back end.

#include <array>
#include <span>

#include "core/tensor.h"
#include "core/workspace.h"
#include "gpu/memory.h"
#include "indexer/arguments.h"
#include "indexer/plan.h"

namespace sparsetile {
namespace {

using indexer::ScoringInputs;

constexpr Checks kScoresCheck("index_scores");
constexpr Checks kTopKCheck("top_k");
constexpr Checks kSelectCheck("select_tokens");

bool on_cpu(const Tensor& result) { return result.device.type == DeviceType::kCpu; }

/// Empty for a call that launches no kernel.
template <class Problem>
indexer::GpuPlan plan_for(const Problem& problem, const Tensor& result) {
  if (on_cpu(result) || element_count(result.shape) == 0) return {};
  return indexer::make_plan(problem, gpu::device_facts(result.device.index));
}

template <class Problem>
std::size_t workspace_bytes(const Problem& problem, const Tensor& result) {
  return plan_for(problem, result).selection.workspace_bytes;
}

/// Makes the checks that come last, and then calls `work(run)` if there is anything to do. `run`
/// takes any problem of the same shape as `problem`.
template <class Inputs, class Problem, class Work>
void check_then(const Checks& check, const Inputs& in, const Problem& problem,
                const Argument& result, const Context& context, const Work& work) {
  check.memory(in.all(), {&result, 1});
  if (element_count(result->shape) == 0) return;
  const indexer::GpuPlan plan = plan_for(problem, *result.tensor);
  const std::optional<Context> ready =
      with_workspace(check, context, plan.selection.workspace_bytes);
  if (!ready) return;
  const bool checking = checks_values();
  if (checking) in.check_values(context.stream);
  work([&](const Problem& part) {
    on_cpu(*result.tensor) ? indexer::run_on_cpu(part) : indexer::run_on_gpu(part, plan, *ready);
  });
  if (checking && !on_cpu(*result.tensor)) gpu::synchronize(result->device.index, context.stream);
}

indexer::ScoresProblem scores_problem(const ScoringInputs& in, const Tensor& scores,
                                      const IndexerOptions& options) {
  return {in.scoring(), in.result({"scores", &scores}, DType::kFloat32, in.scoring().columns()),
          options.fill_outside};
}

indexer::SelectProblem select_problem(const ScoringInputs& in, std::int64_t top_k,
                                      const Tensor& picks) {
  indexer::check_pick_count(kSelectCheck, "top_k", top_k);
  return {in.scoring(), in.result({"picks", &picks}, DType::kInt32, top_k)};
}

/// The inputs of top_k. Its back ends take two leading dimensions, so more make several problems.
class TopKInputs {
 public:
  TopKInputs(const Tensor& scores, std::int64_t k, const TopKOptions& options)
      : scores_{"scores", &scores},
        starts_(indexer::optional_argument("starts", options.starts)),
        ends_(indexer::optional_argument("ends", options.ends)),
        picks_shape_(scores.shape) {
    for (const Argument& argument : all()) {
      if (argument.tensor != nullptr) kTopKCheck.view(argument, scores_);
    }
    kTopKCheck.floating(scores_);
    if (scores.rank() == 0) kTopKCheck.fail("scores has shape [], expected [..., N]");
    indexer::check_columns(kTopKCheck, scores.shape.back());
    indexer::check_pick_count(kTopKCheck, "k", k);
    indexer::check_bound_shape(kTopKCheck, starts_, leading(scores.shape));
    indexer::check_bound_shape(kTopKCheck, ends_, leading(scores.shape));
    picks_shape_[scores.rank() - 1] = k;
    if (scores.rank() > 3) outer_ = Dims(std::span(scores.shape.begin(), scores.shape.end() - 3));
  }

  std::array<Argument, 3> all() const { return {scores_, starts_, ends_}; }
  const Dims& picks_shape() const { return picks_shape_; }
  std::int64_t problems() const { return element_count(outer_); }

  void check_picks(const Argument& picks) const {
    kTopKCheck.view(picks, scores_);
    kTopKCheck.dtype(picks, DType::kInt32);
    kTopKCheck.shape(picks, picks_shape_);
  }

  void check_values(void* stream) const {
    indexer::check_bound_values(kTopKCheck, starts_, scores_->shape.back(), stream);
    indexer::check_bound_values(kTopKCheck, ends_, scores_->shape.back(), stream);
  }

  indexer::TopKProblem problem(const Tensor& picks, std::int64_t number) const {
    indexer::TopKProblem problem{part(*scores_.tensor, 3, number), {}, part(picks, 3, number)};
    if (starts_.tensor != nullptr) problem.windows.starts = part(*starts_.tensor, 2, number);
    if (ends_.tensor != nullptr) problem.windows.ends = part(*ends_.tensor, 2, number);
    return problem;
  }

 private:
  /// The `number`th view of the last `rank` dimensions.
  Tensor part(Tensor tensor, int rank, std::int64_t number) const {
    while (tensor.rank() < rank) tensor = with_unit_axis(tensor, 0);
    if (number > 0 && element_count(tensor.shape) > 0) {
      tensor.data = static_cast<std::byte*>(tensor.data) +
                    offset_of(outer_, tensor.strides, number) * size_of(tensor.dtype);
    }
    tensor.shape = Dims(std::span(tensor.shape.end() - rank, tensor.shape.end()));
    tensor.strides = Dims(std::span(tensor.strides.end() - rank, tensor.strides.end()));
    return tensor;
  }

  Argument scores_, starts_, ends_;
  Dims picks_shape_;
  Dims outer_;
};

}  // namespace

void index_scores(const Tensor& q, const IndexKeys& k, const Tensor& weights, const Tensor& scores,
                  const IndexerOptions& options, const Context& context) {
  const ScoringInputs in(kScoresCheck, q, k, weights, options);
  const indexer::ScoresProblem problem = scores_problem(in, scores, options);
  check_then(kScoresCheck, in, problem, {"scores", &scores}, context,
             [&](const auto& run) { run(problem); });
}

void top_k(const Tensor& scores, std::int64_t k, const Tensor& picks, const TopKOptions& options,
           const Context& context) {
  const TopKInputs in(scores, k, options);
  in.check_picks({"picks", &picks});
  const indexer::TopKProblem first = in.problem(picks, 0);
  check_then(kTopKCheck, in, first, {"picks", &picks}, context, [&](const auto& run) {
    run(first);
    for (std::int64_t number = 1; number < in.problems(); ++number) {
      run(in.problem(picks, number));
    }
  });
}

void select_tokens(const Tensor& q, const IndexKeys& k, const Tensor& weights, std::int64_t top_k,
                   const Tensor& picks, const IndexerOptions& options, const Context& context) {
  const ScoringInputs in(kSelectCheck, q, k, weights, options);
  const indexer::SelectProblem problem = select_problem(in, top_k, picks);
  check_then(kSelectCheck, in, problem, {"picks", &picks}, context,
             [&](const auto& run) { run(problem); });
}

Dims index_scores_shape(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                        const IndexerOptions& options) {
  const ScoringInputs in(kScoresCheck, q, k, weights, options);
  return in.result_shape(in.scoring().columns());
}

Dims top_k_shape(const Tensor& scores, std::int64_t k, const TopKOptions& options) {
  return TopKInputs(scores, k, options).picks_shape();
}

Dims select_tokens_shape(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                         std::int64_t top_k, const IndexerOptions& options) {
  const ScoringInputs in(kSelectCheck, q, k, weights, options);
  indexer::check_pick_count(kSelectCheck, "top_k", top_k);
  return in.result_shape(top_k);
}

std::size_t index_scores_workspace_bytes(const Tensor& q, const IndexKeys& k, const Tensor& weights,
                                         const Tensor& scores, const IndexerOptions& options) {
  const ScoringInputs in(kScoresCheck, q, k, weights, options);
  return workspace_bytes(scores_problem(in, scores, options), scores);
}

std::size_t top_k_workspace_bytes(const Tensor& scores, std::int64_t k, const Tensor& picks,
                                  const TopKOptions& options) {
  const TopKInputs in(scores, k, options);
  in.check_picks({"picks", &picks});
  return workspace_bytes(in.problem(picks, 0), picks);
}

std::size_t select_tokens_workspace_bytes(const Tensor& q, const IndexKeys& k,
                                          const Tensor& weights, std::int64_t top_k,
                                          const Tensor& picks, const IndexerOptions& options) {
  const ScoringInputs in(kSelectCheck, q, k, weights, options);
  return workspace_bytes(select_problem(in, top_k, picks), picks);
}

}  // namespace sparsetile
