// sparse_mla: checks the arguments, brings them to one form, and picks the back end.

#include <algorithm>
#include <array>
#include <cmath>

#include "core/checks.h"
#include "core/tensor.h"
#include "gpu/memory.h"
#include "layout/host_view.h"
#include "mla/problem.h"

namespace sparsetile {
namespace {

constexpr Checks kCheck("sparse_mla");

const Tensor* if_given(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }

/// The inputs as the caller gave them.
struct Inputs {
  Argument q, kv, indices, lengths, sink, q_offsets;

  Inputs(const Tensor& q, const Tensor& kv, const Tensor& indices, const SparseMlaOptions& options)
      : q{"q", &q},
        kv{"kv", &kv},
        indices{"indices", &indices},
        lengths{"lengths", if_given(options.lengths)},
        sink{"sink", if_given(options.sink)},
        q_offsets{"q_offset", options.causal ? std::get_if<Tensor>(&options.q_offset) : nullptr} {}

  std::array<Argument, 6> all() const { return {q, kv, indices, lengths, sink, q_offsets}; }
  bool flat() const { return q->rank() == 3; }

  Tensor batched(const Tensor& tensor) const { return flat() ? with_unit_axis(tensor, 0) : tensor; }

  /// `kv` or `indices` with both `B` and `G`.
  Tensor grouped(const Tensor& tensor) const {
    return tensor.rank() < q->rank() ? with_unit_axis(batched(tensor), 2) : batched(tensor);
  }
};

std::array<Argument, 3> named(const SparseMlaResult& result) {
  return {
      {{"out", &result.out}, {"lse", &result.lse}, {"max_logits", if_given(result.max_logits)}}};
}

void check_types_and_ranks(const Inputs& in) {
  for (const Argument& argument : in.all()) {
    if (argument.tensor != nullptr) kCheck.view(argument, in.q);
  }
  kCheck.floating(in.q);
  kCheck.dtype(in.kv, in.q->dtype);
  kCheck.integer(in.indices);

  const int rank = in.q->rank();
  if (rank != 3 && rank != 4) {
    kCheck.fail("q has shape {}, expected [T, H, D] or [B, S, H, D]", to_string(in.q->shape));
  }
  const auto check_rank = [&](const Argument& argument, std::string_view expected) {
    if (argument->rank() != rank && argument->rank() != rank - 1) {
      kCheck.fail("{} has shape {}, expected {} as q has shape {}", argument.name,
                  to_string(argument->shape), expected, to_string(in.q->shape));
    }
  };
  check_rank(in.kv, in.flat() ? "[N, G, D] or [N, D]" : "[B, N, G, D] or [B, N, D]");
  check_rank(in.indices, in.flat() ? "[T, G, K] or [T, K]" : "[B, S, G, K] or [B, S, K]");
}

void check_extents(const Inputs& in, const mla::Problem& problem) {
  const auto expect = [](const Argument& argument, std::string_view extent, std::int64_t value,
                         const Argument& source, std::int64_t expected) {
    if (value != expected) {
      kCheck.fail("{} of shape {} has {} {}, expected {} as in {} of shape {}", argument.name,
                  to_string(argument->shape), extent, value, expected, source.name,
                  to_string(source->shape));
    }
  };
  expect(in.kv, "batch size", problem.kv.shape[0], in.q, problem.batch());
  expect(in.kv, "head size", problem.kv.shape[3], in.q, problem.head_dim());
  expect(in.indices, "batch size", problem.indices.shape[0], in.q, problem.batch());
  expect(in.indices, "query count", problem.indices.shape[1], in.q, problem.queries());
  expect(in.indices, "group count", problem.indices.shape[2], in.kv, problem.groups());
  if (problem.groups() == 0 || problem.heads() % problem.groups() != 0) {
    kCheck.fail("kv of shape {} has {} groups, expected a divisor of q's {} heads",
                to_string(in.kv->shape), problem.groups(), problem.heads());
  }
  if (problem.heads() > mla::kMaxHeads) {
    kCheck.fail<Unsupported>("q has {} heads, expected at most {}", problem.heads(),
                             mla::kMaxHeads);
  }
  if (problem.picks() > mla::kMaxPicks) {
    kCheck.fail<Unsupported>("indices has lists of {} entries, expected at most {}",
                             problem.picks(), mla::kMaxPicks);
  }
}

void add_positions(const Inputs& in, const SparseMlaOptions& options, mla::Problem& problem) {
  if (options.kv_stride < 1) kCheck.fail("kv_stride is {}, expected at least 1", options.kv_stride);
  if (!options.causal) return;
  problem.causal = true;
  problem.kv_stride = options.kv_stride;
  if (in.q_offsets.tensor != nullptr) {
    kCheck.integer(in.q_offsets);
    Tensor offsets = *in.q_offsets.tensor;
    if (offsets.rank() == 0) {  // One number for every sequence, read on the device.
      offsets.shape = {problem.batch()};
      offsets.strides = {0};
    }
    kCheck.shape({in.q_offsets.name, &offsets}, {problem.batch()});
    problem.q_offsets = offsets;
    return;
  }
  const auto* given = std::get_if<std::int64_t>(&options.q_offset);
  if (given == nullptr && options.kv_stride > 1) {
    kCheck.fail("q_offset is not given, expected one with causal and kv_stride {}",
                options.kv_stride);
  }
  problem.q_offset = std::clamp(given != nullptr ? *given : problem.keys() - problem.queries(),
                                -mla::kMaxPosition, mla::kMaxPosition);
}

void add_options(const Inputs& in, const SparseMlaOptions& options, mla::Problem& problem) {
  if (options.value_dim < 1 || options.value_dim > problem.head_dim()) {
    kCheck.fail("value_dim is {}, expected from 1 to the head size {}", options.value_dim,
                problem.head_dim());
  }
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.head_dim())));
  if (!std::isfinite(problem.scale)) {
    kCheck.fail("scale is {}, expected a finite number", problem.scale);
  }
  if (in.lengths.tensor != nullptr) {
    kCheck.integer(in.lengths);
    kCheck.shape(in.lengths, leading(leading(in.q->shape)));
    problem.lengths = in.batched(*in.lengths.tensor);
  }
  if (in.sink.tensor != nullptr) {
    kCheck.floating(in.sink);
    kCheck.shape(in.sink, {problem.heads()});
    problem.sink = options.sink;
  }
  if (options.lse_convention != LseConvention::kStandard &&
      options.lse_convention != LseConvention::kFlashMla) {
    kCheck.fail("lse_convention has code {}, expected an LseConvention",
                static_cast<int>(options.lse_convention));
  }
  problem.lse_convention = options.lse_convention;
  problem.batch_invariant = options.batch_invariant;
  add_positions(in, options, problem);
}

/// All of the problem but its results.
mla::Problem describe(const Inputs& in, const SparseMlaOptions& options) {
  check_types_and_ranks(in);
  mla::Problem problem;
  problem.q = in.batched(*in.q.tensor);
  problem.kv = in.grouped(*in.kv.tensor);
  problem.indices = in.grouped(*in.indices.tensor);
  check_extents(in, problem);
  add_options(in, options, problem);
  return problem;
}

Dims out_shape(const Inputs& in, const SparseMlaOptions& options) {
  Dims shape = in.q->shape;
  shape[shape.rank() - 1] = options.value_dim;
  return shape;
}

mla::Problem describe(const Inputs& in, const SparseMlaOptions& options,
                      const SparseMlaResult& result) {
  mla::Problem problem = describe(in, options);
  const auto checked = [&](const Argument& argument, DType dtype, const Dims& shape) {
    kCheck.view(argument, in.q);
    kCheck.dtype(argument, dtype);
    kCheck.shape(argument, shape);
    return in.batched(*argument.tensor);
  };
  const auto [out, lse, max_logits] = named(result);
  const Dims rows = leading(in.q->shape);
  problem.out = checked(out, in.q->dtype, out_shape(in, options));
  problem.lse = checked(lse, DType::kFloat32, rows);
  if (result.max_logits) problem.max_logits = checked(max_logits, DType::kFloat32, rows);
  return problem;
}

bool has_rows(const mla::Problem& problem) { return element_count(problem.lse.shape) > 0; }

/// Throws for the first length or index out of range.
void check_values(const Inputs& in, const mla::Problem& problem, void* stream) {
  const layout::HostView indices(problem.indices, stream);
  std::optional<layout::HostView> lengths;
  if (problem.lengths) lengths.emplace(*problem.lengths, stream);
  const Dims lists = leading(indices->shape);  // [B, S, G]
  const Dims queries = leading(lists);
  for (std::int64_t list = 0; list < element_count(lists); ++list) {
    const std::int64_t query = list / problem.groups();
    const auto describe_query = [&] {
      if (in.flat()) return fmt::format("query {}", query);
      return fmt::format("query {} of sequence {}", query % problem.queries(),
                         query / problem.queries());
    };
    std::int64_t length = problem.picks();
    if (lengths) {
      const layout::HostView& view = *lengths;
      length = load_integer(view->data, view->dtype, offset_of(queries, view->strides, query));
    }
    if (length < 0 || length > problem.picks()) {
      kCheck.fail("lengths holds {} for {}, expected from 0 to {}", length, describe_query(),
                  problem.picks());
    }
    const std::int64_t start = offset_of(lists, indices->strides, list);
    for (std::int64_t entry = 0; entry < length; ++entry) {
      const std::int64_t index =
          load_integer(indices->data, indices->dtype, start + entry * indices->strides[3]);
      if (index < -1 || index >= problem.keys()) {
        kCheck.fail("indices holds {} at entry {} for {}, group {}, expected -1 or one of {} rows",
                    index, entry, describe_query(), list % problem.groups(), problem.keys());
      }
    }
  }
}

}  // namespace

void sparse_mla(const Tensor& q, const Tensor& kv, const Tensor& indices,
                const SparseMlaResult& result, const SparseMlaOptions& options,
                const Context& context) {
  const Inputs in(q, kv, indices, options);
  const mla::Problem problem = describe(in, options, result);
  kCheck.memory(in.all(), named(result));
  if (!has_rows(problem)) return;
  const bool on_cpu = q.device.type == DeviceType::kCpu;
  if (!on_cpu) kCheck.workspace(context, mla::gpu_workspace_bytes(problem));
  const bool checking = checks_values();
  if (checking) check_values(in, problem, context.stream);
  if (on_cpu) {
    mla::run_on_cpu(problem);
    return;
  }
  mla::run_on_gpu(problem, context);
  if (checking) gpu::synchronize(q.device.index, context.stream);
}

Dims sparse_mla_out_shape(const Tensor& q, const Tensor& kv, const Tensor& indices,
                          const SparseMlaOptions& options) {
  const Inputs in(q, kv, indices, options);
  describe(in, options);
  return out_shape(in, options);
}

std::size_t sparse_mla_workspace_bytes(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                       const SparseMlaResult& result,
                                       const SparseMlaOptions& options) {
  const mla::Problem problem = describe(Inputs(q, kv, indices, options), options, result);
  if (q.device.type == DeviceType::kCpu || !has_rows(problem)) return 0;
  return mla::gpu_workspace_bytes(problem);
}

}  // namespace sparsetile
