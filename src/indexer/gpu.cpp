#include <algorithm>

#include "core/arithmetic.h"
#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"
#include "indexer/plan.h"

namespace sparsetile::indexer {
namespace {

/// The last four dimensions of `tensor`.
Vectors vectors_of(const Tensor& tensor) {
  const int number_bytes = size_of(tensor.dtype);
  const int first = tensor.rank() - 4;
  Vectors vectors{.data = static_cast<const u8*>(tensor.data),
                  .strides = {},
                  .bytes = static_cast<i32>(tensor.shape.back() * number_bytes),
                  .access = 1};
  auto all_bits = reinterpret_cast<std::uintptr_t>(tensor.data) | vectors.bytes;
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.shape[first + axis] <= 1 || element_count(tensor.shape) == 0) continue;
    vectors.strides[axis] = tensor.strides[first + axis] * number_bytes;
    if (axis < 3) all_bits |= vectors.strides[axis];
  }
  if (vectors.strides[3] == number_bytes && all_bits % 4 == 0) {
    vectors.access = all_bits % 16 == 0 ? 16 : 4;
  }
  return vectors;
}

Keys keys_of(const Scoring& scoring, const gpu::DeviceFacts& facts) {
  const pages::Layout& layout = scoring.keys;
  const Tensor tensor = key_tensor(scoring);
  Keys keys{};
  keys.vectors = vectors_of(tensor);
  keys.table = gpu::make_view<2>(scoring.block_table);
  keys.reused = !scoring.block_table || scoring.rows() > 8 * scoring.block_table->shape[0];
  keys.pages = static_cast<i32>(layout.pages);
  if (scoring.block_table) keys.page_size = device::Divisor::of(layout.page_size);
  if (!keys.reused && keys.vectors.access > 1 && scoring.rows() <= scoring_rows(facts)) {
    keys.cold_sequences = static_cast<i32>(scoring.block_table->shape[0]);
  }
  keys.box_rows = key_box_rows(scoring, facts);
  if (keys.box_rows > 0) {
    keys.map = gpu::make_tensor_map(
        tensor, {1, 1, 1, keys.box_rows, device::kSlabRowBytes / size_of(tensor.dtype)},
        gpu::Swizzle::k128Bytes);
  }
  if (scoring.k_scale) {
    const device::View<1> scales = gpu::make_view<1>(*scoring.k_scale);
    keys.scales = static_cast<const u8*>(scales.data);
    keys.scale_stride = scales.strides[0] * size_of(scoring.k_scale->dtype);
    keys.scale_type = scales.type;
  } else if (layout.format != PageFormat::kPlain && layout.pages > 0) {
    keys.scales = keys.vectors.data + layout.scales_at;
    keys.scale_stride = layout.scale_stride;
    keys.scale_type = device::Scalar::kFloat32;
  }
  keys.scales_are_words =
      keys.scales != nullptr && keys.scale_type == device::Scalar::kFloat32 &&
      (reinterpret_cast<std::uintptr_t>(keys.scales) | keys.vectors.strides[1]) % 4 == 0;
  return keys;
}

/// All rows of a result `[B, S, ...]`.
Rows all_rows(const Tensor& result, std::int64_t columns, const Windows& windows,
              const std::optional<Tensor>& q_starts) {
  return {.starts = gpu::make_view<2>(windows.starts),
          .ends = gpu::make_view<2>(windows.ends),
          .q_starts = gpu::make_view<1>(q_starts),
          .q_starts_count = q_starts ? static_cast<i32>(q_starts->shape[0]) : 0,
          .queries = device::Divisor::of(result.shape[1]),
          .columns = static_cast<i32>(columns),
          .first = 0,
          .count = static_cast<i32>(result.shape[0] * result.shape[1])};
}

template <class Launch>
void for_each_run(const Rows& all, int most_rows, const Launch& launch) {
  for (Rows rows = all; rows.first < all.count; rows.first += most_rows) {
    rows.count = std::min(most_rows, all.count - rows.first);
    launch(rows);
  }
}

// The two launchers load their kernels when they are made, so that one that fails to compile leaves
// the results untouched.

class ScoreLauncher {
 public:
  ScoreLauncher(const Variant& variant, const Scoring& scoring)
      : facts_(gpu::device_facts(scoring.q.device.index)),
        variant_(variant),
        kernel_(gpu::load_kernel(scoring_kernel(variant_, facts_), scoring.q.device.index)),
        params_{.keys = keys_of(scoring, facts_),
                .q = vectors_of(scoring.q),
                .weights = gpu::make_view<3>(scoring.weights),
                .rows = {},
                .scores = {},
                .meetings = nullptr,
                .heads = static_cast<i32>(scoring.heads()),
                .score_stride = 0} {}

  void launch(const Rows& rows, const Scores& scores, Meeting* meetings, void* stream) {
    params_.rows = rows;
    params_.scores = scores;
    params_.score_stride = static_cast<i32>(scores.view.strides[2] * 4);
    params_.meetings = meetings;
    gpu::launch(kernel_, scoring_grid(variant_, rows.count, rows.columns, facts_), &params_,
                stream);
  }

 private:
  const gpu::DeviceFacts& facts_;
  Variant variant_;
  const gpu::Kernel& kernel_;
  ScoreParams params_;
};

Selector selector_for(const GpuPlan& plan, bool packed) {
  if (plan.variant.form == ScoringForm::kHalves) return Selector::kHalves;
  if (!packed) return Selector::kAnyScores;
  return plan.selection.alone ? Selector::kPackedAlone : Selector::kPacked;
}

class SelectLauncher {
 public:
  SelectLauncher(const GpuPlan& plan, const Tensor& picks, bool packed, const Context& context)
      : plan_(plan.selection),
        picks_(picks),
        context_(context),
        kernel_(
            gpu::load_kernel(selection_kernel(selector_for(plan, packed)), picks.device.index)) {}

  /// To be zeroed before each launch; null when blocks share no rows.
  Meeting* meetings() const { return shared<Meeting>(plan_.meetings_at); }

  /// `after_scoring` lets the kernel start before the scores are ready.
  void launch(const Rows& rows, const Scores& scores, bool after_scoring) const {
    const SelectParams params{.rows = rows,
                              .scores = scores,
                              .picks = gpu::make_view<3>(picks_),
                              .meetings = meetings(),
                              .lists = shared<Candidate>(plan_.lists_at),
                              .count = static_cast<i32>(picks_.shape[2]),
                              .parts = plan_.parts,
                              .capacity = plan_.capacity,
                              .samples = plan_.samples};
    const int blocks = std::min(plan_.blocks, rows.count * plan_.parts);
    gpu::launch(kernel_, {blocks, plan_.shared_bytes, after_scoring}, &params, context_.stream);
  }

 private:
  template <class T>
  T* shared(std::size_t offset) const {
    if (plan_.parts == 1) return nullptr;
    return reinterpret_cast<T*>(static_cast<std::byte*>(context_.workspace) + offset);
  }

  const SelectionPlan& plan_;
  const Tensor& picks_;
  const Context& context_;
  const gpu::Kernel& kernel_;
};

}  // namespace

void run_on_gpu(const ScoresProblem& problem, const GpuPlan& plan, const Context& context) {
  const Scoring& scoring = problem.scoring;
  const int device = problem.scores.device.index;
  const gpu::DeviceScope scope(device);
  ScoreLauncher scorer(plan.variant, scoring);
  const Rows all = all_rows(problem.scores, scoring.columns(), scoring.windows, scoring.q_starts);
  const Scores scores{gpu::make_view<3>(problem.scores), 0};
  if (problem.fill_outside &&
      (scoring.windows.starts || scoring.windows.ends || scoring.q_starts)) {
    const FillParams params{all, scores};
    gpu::launch(gpu::load_kernel(filling_kernel(), device),
                {std::int64_t{all.count} * ceil_div(all.columns, kFillColumns)}, &params,
                context.stream);
  }
  for_each_run(all, scoring_rows(gpu::device_facts(device)),
               [&](const Rows& rows) { scorer.launch(rows, scores, nullptr, context.stream); });
}

void run_on_gpu(const TopKProblem& problem, const GpuPlan& plan, const Context& context) {
  const gpu::DeviceScope scope(problem.picks.device.index);
  const Tensor& scores = problem.scores;
  const bool packed =
      scores.dtype == DType::kFloat32 && (scores.strides[2] == 1 || scores.shape[2] <= 1);
  const SelectLauncher selector(plan, problem.picks, packed, context);
  const Rows all = all_rows(problem.picks, scores.shape[2], problem.windows, std::nullopt);
  if (selector.meetings() != nullptr) {
    gpu::zero_words(selector.meetings(), all.count * sizeof(Meeting) / 4, context.stream);
  }
  selector.launch(all, {gpu::make_view<3>(scores), 0}, false);
}

void run_on_gpu(const SelectProblem& problem, const GpuPlan& plan, const Context& context) {
  const Scoring& scoring = problem.scoring;
  const std::int64_t pitch = plan.selection.pitch;
  const gpu::DeviceScope scope(problem.picks.device.index);
  ScoreLauncher scorer(plan.variant, scoring);
  const SelectLauncher selector(plan, problem.picks, true, context);
  const device::View<3> scratch{
      context.workspace, {scoring.queries() * pitch, pitch, 1}, device::Scalar::kFloat32};
  const Rows all = all_rows(problem.picks, scoring.columns(), scoring.windows, scoring.q_starts);
  for_each_run(all, plan.selection.launch_rows, [&](const Rows& rows) {
    const Scores scores{scratch, -rows.first * pitch};
    scorer.launch(rows, scores, selector.meetings(), context.stream);
    selector.launch(rows, scores, true);
  });
}

}  // namespace sparsetile::indexer
