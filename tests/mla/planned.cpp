#include "mla/planned.h"

#include "core/arithmetic.h"

namespace sparsetile::test {
namespace {

Tensor shaped(DType dtype, const Dims& shape) {
  return Tensor::contiguous(nullptr, dtype, shape, {DeviceType::kCuda, 0});
}

mla::Source source_of(const PagedCase& call, const SourceCase& spec) {
  const Case& queries = call.queries;
  mla::Source source;
  if (spec.addressing == Addressing::kTensor) {
    source.kv =
        shaped(queries.dtype, {queries.batch, spec.tokens, queries.groups, queries.head_dim});
  } else {
    const std::int64_t columns = ceil_div(spec.tokens, spec.pool.page_size);
    source.kv = pages::Layout{.device = {DeviceType::kCuda, 0},
                              .format = spec.pool.format,
                              .pages = 1 + call.sequences() * columns,
                              .page_size = spec.pool.page_size,
                              .width = queries.head_dim,
                              .column_stride = 2};
    if (spec.addressing != Addressing::kSlots) {
      source.block_table = shaped(DType::kInt32, {call.sequences(), columns});
    }
  }
  if (spec.addressing == Addressing::kDense) {
    source.kv_lengths = shaped(DType::kInt32, {call.sequences()});
  } else {
    source.indices =
        shaped(DType::kInt32, {queries.batch, queries.queries, queries.groups, spec.picks});
  }
  return source;
}

}  // namespace

mla::Plan plan_of(const PagedCase& spec, const gpu::DeviceFacts& facts) {
  const Case& queries = spec.queries;
  const auto rows_of = [&](std::int64_t columns) {
    return shaped(queries.dtype, {queries.batch, queries.queries, queries.heads(), columns});
  };
  mla::Problem problem;
  problem.q = rows_of(queries.head_dim);
  problem.out = rows_of(queries.value_dim);
  problem.source = source_of(spec, spec.source);
  if (spec.extra) problem.extra = source_of(spec, *spec.extra);
  if (!spec.q_starts.empty()) problem.q_starts = shaped(DType::kInt32, {spec.sequences() + 1});
  problem.batch_invariant = queries.batch_invariant;
  return mla::make_plan(problem, facts);
}

}  // namespace sparsetile::test
