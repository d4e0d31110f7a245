// Checks the arguments, and brings them to one form.

#include "mla/call.h"

#include <algorithm>
#include <cmath>

#include "core/ragged.h"
#include "core/tensor.h"

namespace sparsetile::mla {
namespace {

constexpr std::int64_t kMaxTableColumns = std::int64_t{1} << 31;

bool given(const Argument& argument) { return argument.tensor != nullptr; }

Tensor batched(const Call& call, const Tensor& tensor) {
  return call.flat() ? with_unit_axis(tensor, 0) : tensor;
}

/// `kv` or `indices` with both `B` and `G`.
Tensor grouped(const Call& call, const Argument& argument, std::string_view expected) {
  const int rank = call.q->rank();
  if (argument->rank() != rank && argument->rank() != rank - 1) {
    call.check().fail("{} has shape {}, expected {} as q has shape {}", argument.name,
                      to_string(argument->shape), expected, to_string(call.q->shape));
  }
  const Tensor tensor = batched(call, *argument.tensor);
  return argument->rank() < rank ? with_unit_axis(tensor, 2) : tensor;
}

void expect_extent(const Call& call, const Argument& argument, std::string_view extent,
                   std::int64_t value, const Argument& other, std::int64_t expected) {
  if (value != expected) {
    call.check().fail("{} of shape {} has {} {}, expected {} as in {} of shape {}", argument.name,
                      to_string(argument->shape), extent, value, expected, other.name,
                      to_string(other->shape));
  }
}

void add_queries(const Call& call, Problem& problem) {
  const Checks check = call.check();
  check.floating(call.q);
  if (call.q->rank() != 3 && call.q->rank() != 4) {
    check.fail("q has shape {}, expected [T, H, D] or [B, S, H, D]", to_string(call.q->shape));
  }
  problem.q = batched(call, *call.q.tensor);
  if (problem.heads() > kMaxHeads) {
    check.fail<Unsupported>("q has {} heads, expected at most {}", problem.heads(), kMaxHeads);
  }
  if (!given(call.q_starts)) return;
  if (!call.flat()) {
    check.fail("q has shape {}, expected [T, H, D] with q_starts", to_string(call.q->shape));
  }
  check_starts_shape(check, call.q_starts);
  problem.q_starts = *call.q_starts.tensor;
}

Source describe_keys(const Call& call, const SourceArguments& in, const Problem& problem) {
  const Checks check = call.check();
  if (in.pages == nullptr) {
    check.dtype(in.kv, call.q->dtype);
    const Tensor kv =
        grouped(call, in.kv, call.flat() ? "[N, G, D] or [N, D]" : "[B, N, G, D] or [B, N, D]");
    expect_extent(call, in.kv, "batch size", kv.shape[0], call.q, problem.batch());
    return {kv};
  }
  const pages::Layout layout = pages::describe(check, in.kv.name, *in.pages);
  if (layout.format == PageFormat::kFp8Index) {
    check.fail("{} has format fp8_index, expected plain, fp8_v32 or fp8_v4", in.kv.name);
  }
  if (layout.format == PageFormat::kPlain) check.dtype(in.kv, call.q->dtype);
  return {layout};
}

void add_lists(const Call& call, const SourceArguments& in, const Problem& problem,
               Source& source) {
  const Checks check = call.check();
  check.integer(in.indices);
  const Tensor indices =
      grouped(call, in.indices, call.flat() ? "[T, G, K] or [T, K]" : "[B, S, G, K] or [B, S, K]");
  expect_extent(call, in.indices, "batch size", indices.shape[0], call.q, problem.batch());
  expect_extent(call, in.indices, "query count", indices.shape[1], call.q, problem.queries());
  expect_extent(call, in.indices, "group count", indices.shape[2], in.kv, source.groups());
  source.indices = indices;
  if (source.picks() > kMaxPicks) {
    check.fail<Unsupported>("{} has lists of {} entries, expected at most {}", in.indices.name,
                            source.picks(), kMaxPicks);
  }
  if (given(in.lengths)) {
    check.integer(in.lengths);
    check.shape(in.lengths, leading(leading(call.q->shape)));
    source.lengths = batched(call, *in.lengths.tensor);
  }
}

void add_table(const Call& call, const SourceArguments& in, const Problem& problem,
               Source& source) {
  const Checks check = call.check();
  const Argument& table = in.block_table;
  if (in.pages == nullptr) {
    check.fail("{} is a tensor, expected pages with {}", in.kv.name, table.name);
  }
  if (call.flat() && !problem.q_starts) {
    check.fail("q has shape {}, expected [B, S, H, D], or q_starts, with {}",
               to_string(call.q->shape), table.name);
  }
  check.integer(table);
  if (table->rank() != 2 || table->shape[0] != problem.sequences()) {
    check.fail("{} has shape {}, expected [{}, P], a row for each sequence", table.name,
               to_string(table->shape), problem.sequences());
  }
  if (table->shape[1] > kMaxTableColumns) {
    check.fail<Unsupported>("{} has {} pages a sequence, expected at most {}", table.name,
                            table->shape[1], kMaxTableColumns);
  }
  source.block_table = *table.tensor;
  if (given(in.kv_lengths)) {
    check.integer(in.kv_lengths);
    check.shape(in.kv_lengths, {problem.sequences()});
    source.kv_lengths = *in.kv_lengths.tensor;
  }
}

Source describe_source(const Call& call, const SourceArguments& in, const Problem& problem) {
  const Checks check = call.check();
  Source source = describe_keys(call, in, problem);
  expect_extent(call, in.kv, "head size", source.width(), call.q, problem.head_dim());
  if (given(in.indices)) add_lists(call, in, problem, source);
  if (source.groups() == 0 || problem.heads() % source.groups() != 0) {
    check.fail("{} of shape {} has {} groups, expected a divisor of q's {} heads", in.kv.name,
               to_string(in.kv->shape), source.groups(), problem.heads());
  }
  if (given(in.block_table)) add_table(call, in, problem, source);
  if (in.kv_stride < 1) {
    check.fail("{} is {}, expected at least 1", in.kv_stride_name, in.kv_stride);
  }
  source.causal = call.options.causal && (in.pages == nullptr || source.block_table);
  if (source.causal) source.kv_stride = in.kv_stride;
  return source;
}

/// Throws unless `N - S` is the plain meaning of a q_offset left out.
void check_default_offset(const Call& call, const Problem& problem) {
  const auto refuse = [&](std::string_view reason) {
    call.check().fail("q_offset is not given, expected one with causal and {}", reason);
  };
  for (const SourceArguments* in : {&call.source, &call.extra}) {
    if (in->pages != nullptr) refuse("pages");
    if (in->kv_stride > 1) refuse(fmt::format("{} {}", in->kv_stride_name, in->kv_stride));
  }
  if (problem.q_starts) refuse("q_starts");
}

void add_positions(const Call& call, Problem& problem) {
  const Checks check = call.check();
  if (!problem.source.causal && !(problem.extra && problem.extra->causal)) {
    check.fail(
        "causal is set and indices names slots, expected a block_table that gives positions");
  }
  if (given(call.q_offsets)) {
    check.integer(call.q_offsets);
    Tensor offsets = *call.q_offsets.tensor;
    if (offsets.rank() == 0) {  // One number for every sequence, read on the device.
      offsets.shape = {problem.sequences()};
      offsets.strides = {0};
    }
    check.shape({call.q_offsets.name, &offsets}, {problem.sequences()});
    problem.q_offsets = offsets;
    return;
  }
  const auto* offset = std::get_if<std::int64_t>(&call.options.q_offset);
  if (offset == nullptr) check_default_offset(call, problem);
  problem.q_offset = std::clamp(offset != nullptr ? *offset : problem.keys() - problem.queries(),
                                -kMaxPosition, kMaxPosition);
}

void add_options(const Call& call, Problem& problem) {
  const Checks check = call.check();
  const SparseMlaOptions& options = call.options;
  if (options.value_dim < 1 || options.value_dim > problem.head_dim()) {
    check.fail("value_dim is {}, expected from 1 to the head size {}", options.value_dim,
               problem.head_dim());
  }
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.head_dim())));
  if (!std::isfinite(problem.scale)) {
    check.fail("scale is {}, expected a finite number", problem.scale);
  }
  if (given(call.sink)) {
    check.floating(call.sink);
    check.shape(call.sink, {problem.heads()});
    problem.sink = options.sink;
  }
  if (options.lse_convention != LseConvention::kStandard &&
      options.lse_convention != LseConvention::kFlashMla) {
    check.fail("lse_convention has code {}, expected an LseConvention",
               static_cast<int>(options.lse_convention));
  }
  problem.lse_convention = options.lse_convention;
  problem.batch_invariant = options.batch_invariant;
}

}  // namespace

std::array<Argument, 13> Call::inputs() const {
  return {q,
          source.kv,
          source.indices,
          source.lengths,
          source.block_table,
          source.kv_lengths,
          extra.kv,
          extra.indices,
          extra.lengths,
          extra.block_table,
          sink,
          q_offsets,
          q_starts};
}

Dims Call::out_shape() const {
  Dims shape = q->shape;
  shape[shape.rank() - 1] = options.value_dim;
  return shape;
}

std::array<Argument, 3> named(const SparseMlaResult& result) {
  return {
      {{"out", &result.out}, {"lse", &result.lse}, {"max_logits", if_given(result.max_logits)}}};
}

Problem describe(const Call& call) {
  for (const Argument& argument : call.inputs()) {
    if (given(argument)) call.check().view(argument, call.q);
  }
  Problem problem;
  problem.operation = call.operation;
  add_queries(call, problem);
  problem.source = describe_source(call, call.source, problem);
  if (given(call.extra.kv)) {
    problem.extra = describe_source(call, call.extra, problem);
    expect_extent(call, call.extra.kv, "group count", problem.extra->groups(), call.source.kv,
                  problem.groups());
  }
  add_options(call, problem);
  if (call.options.causal && problem.source.indices) add_positions(call, problem);
  return problem;
}

Problem describe(const Call& call, const SparseMlaResult& result) {
  Problem problem = describe(call);
  const Checks check = call.check();
  const auto checked = [&](const Argument& argument, DType dtype, const Dims& shape) {
    check.view(argument, call.q);
    check.dtype(argument, dtype);
    check.shape(argument, shape);
    return batched(call, *argument.tensor);
  };
  const auto [out, lse, max_logits] = named(result);
  const Dims rows = leading(call.q->shape);
  problem.out = checked(out, call.q->dtype, call.out_shape());
  problem.lse = checked(lse, DType::kFloat32, rows);
  if (result.max_logits) problem.max_logits = checked(max_logits, DType::kFloat32, rows);
  return problem;
}

}  // namespace sparsetile::mla
