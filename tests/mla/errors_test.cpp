// Bad calls get a typed error that names the cause, and write nothing.

#include <functional>
#include <limits>

#include "mla/call.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

constexpr Case kGood{.batch = 2,
                     .queries = 3,
                     .groups = 2,
                     .group_heads = 4,
                     .head_dim = 32,
                     .value_dim = 32,
                     .keys = 20,
                     .picks = 10,
                     .lengths_dtype = DType::kInt32,
                     .sink_dtype = DType::kFloat32,
                     .causal = true,
                     .offset = Offset::kTensor,
                     .max_logits = true};

class SparseMlaErrors : public BackendTest {
 protected:
  using Spoil = std::function<void(Arguments&)>;

  template <class ErrorType = InvalidArgument>
  static void expect_refused(Call& call, std::string_view text, const Spoil& spoil = {}) {
    Arguments arguments = call.arguments(device());
    if (spoil) spoil(arguments);
    EXPECT_TRUE(refuses<ErrorType>([&] { call.run(arguments); }, "sparse_mla: ", text));
    expect_untouched(call);
  }

  template <class ErrorType = InvalidArgument>
  static void expect_refused(const Case& spec, std::string_view text, const Spoil& spoil = {}) {
    Call call(spec);
    expect_refused<ErrorType>(call, text, spoil);
  }

  static void expect_invalid(std::string_view text, const Spoil& spoil) {
    expect_refused(kGood, text, spoil);
  }

  static void expect_untouched(Call& call) {
    call.fetch_results();
    for (const Array* result : {&call.out, &call.lse, &call.max_logits}) {
      EXPECT_TRUE(result->is_all_poison());
    }
  }
};

Tensor& offsets(Arguments& arguments) { return std::get<Tensor>(arguments.options.q_offset); }

void shift(Tensor& tensor, int bytes) { tensor.data = static_cast<char*>(tensor.data) + bytes; }

TEST_P(SparseMlaErrors, TheGoodCallPasses) { EXPECT_TRUE(is_right(kGood, device())); }

TEST_P(SparseMlaErrors, Types) {
  expect_invalid("q is int32, expected bfloat16", [](Arguments& a) { a.q.dtype = DType::kInt32; });
  expect_invalid("q has type code 99", [](Arguments& a) { a.q.dtype = static_cast<DType>(99); });
  expect_invalid("kv is float16, expected bfloat16",
                 [](Arguments& a) { a.kv.dtype = DType::kFloat16; });
  expect_invalid("indices is float32", [](Arguments& a) { a.indices.dtype = DType::kFloat32; });
  expect_invalid("lengths is float32",
                 [](Arguments& a) { a.options.lengths->dtype = DType::kFloat32; });
  expect_invalid("sink is int32", [](Arguments& a) { a.options.sink->dtype = DType::kInt32; });
  expect_invalid("q_offset is float32", [](Arguments& a) { offsets(a).dtype = DType::kFloat32; });
  expect_invalid("out is float16", [](Arguments& a) { a.result.out.dtype = DType::kFloat16; });
  expect_invalid("lse is int32, expected float32",
                 [](Arguments& a) { a.result.lse.dtype = DType::kInt32; });
  expect_invalid("max_logits is int32",
                 [](Arguments& a) { a.result.max_logits->dtype = DType::kInt32; });
}

TEST_P(SparseMlaErrors, Devices) {
  constexpr Device kOther{DeviceType::kCuda, 7};
  expect_invalid("kv is on cuda:7", [&](Arguments& a) { a.kv.device = kOther; });
  expect_invalid("indices is on cuda:7", [&](Arguments& a) { a.indices.device = kOther; });
  expect_invalid("lengths is on cuda:7", [&](Arguments& a) { a.options.lengths->device = kOther; });
  expect_invalid("sink is on cuda:7", [&](Arguments& a) { a.options.sink->device = kOther; });
  expect_invalid("q_offset is on cuda:7", [&](Arguments& a) { offsets(a).device = kOther; });
  expect_invalid("out is on cuda:7", [&](Arguments& a) { a.result.out.device = kOther; });
  expect_invalid("expected cuda:7 as q is", [&](Arguments& a) { a.q.device = kOther; });
}

TEST_P(SparseMlaErrors, Shapes) {
  const auto drop_two = [](Tensor& tensor) { tensor = without_axis(without_axis(tensor, 0), 0); };
  expect_invalid("q has shape [8, 32], expected [T, H, D]", [&](Arguments& a) { drop_two(a.q); });
  expect_invalid("kv has shape [2, 32], expected [B, N, G, D]",
                 [&](Arguments& a) { drop_two(a.kv); });
  expect_invalid("indices has shape [2, 10]", [&](Arguments& a) { drop_two(a.indices); });
  expect_invalid("has batch size 1, expected 2", [](Arguments& a) { a.kv.shape[0] = 1; });
  expect_invalid("has head size 31, expected 32", [](Arguments& a) { a.kv.shape[3] = 31; });
  expect_invalid("has batch size 1, expected 2", [](Arguments& a) { a.indices.shape[0] = 1; });
  expect_invalid("has query count 2, expected 3", [](Arguments& a) { a.indices.shape[1] = 2; });
  expect_invalid("has group count 1, expected 2",
                 [](Arguments& a) { a.indices = without_axis(a.indices, 2); });
  expect_invalid("has group count 2, expected 1",
                 [](Arguments& a) { a.kv = without_axis(a.kv, 2); });
  expect_invalid("2 groups, expected a divisor of q's 7 heads",
                 [](Arguments& a) { a.q.shape[2] = 7; });
  expect_invalid("has 0 groups", [](Arguments& a) { a.kv.shape[2] = a.indices.shape[2] = 0; });
  expect_invalid("lengths has shape [2, 2], expected [2, 3]",
                 [](Arguments& a) { a.options.lengths->shape[1] = 2; });
  expect_invalid("sink has shape [4], expected [8]",
                 [](Arguments& a) { a.options.sink->shape[0] = 4; });
  expect_invalid("q_offset has shape [1], expected [2]",
                 [](Arguments& a) { offsets(a).shape[0] = 1; });
  expect_invalid("out has shape [2, 3, 8, 16]", [](Arguments& a) { a.result.out.shape[3] = 16; });
  expect_invalid("lse has shape [2, 1, 8]", [](Arguments& a) { a.result.lse.shape[1] = 1; });
  expect_invalid("max_logits has shape [2, 3, 1]",
                 [](Arguments& a) { a.result.max_logits->shape[2] = 1; });
}

TEST_P(SparseMlaErrors, Options) {
  expect_invalid("value_dim is 0", [](Arguments& a) { a.options.value_dim = 0; });
  expect_invalid("value_dim is 512", [](Arguments& a) { a.options.value_dim = 512; });
  expect_invalid("scale is inf", [](Arguments& a) { a.options.scale = kInfinity; });
  expect_invalid("scale is nan", [](Arguments& a) { a.options.scale = kNaN; });
  expect_invalid("kv_stride is 0", [](Arguments& a) { a.options.kv_stride = 0; });
  expect_invalid("lse_convention has code 9",
                 [](Arguments& a) { a.options.lse_convention = static_cast<LseConvention>(9); });
  expect_invalid("q_offset is not given", [](Arguments& a) {
    a.options.kv_stride = 4;
    a.options.q_offset = {};
  });
}

TEST_P(SparseMlaErrors, Memory) {
  constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
  expect_invalid("kv has strides [1]", [](Arguments& a) { a.kv.strides = {1}; });
  expect_invalid("expected no negative extent", [](Arguments& a) { a.kv.shape[1] = -1; });
  expect_invalid("64 bits", [](Arguments& a) { a.kv.strides[0] = kLeast; });
  expect_invalid("64 bits", [](Arguments& a) { a.kv.shape[1] = std::int64_t{1} << 62; });
  expect_invalid("kv has null data", [](Arguments& a) { a.kv.data = nullptr; });
  expect_invalid("lse has null data", [](Arguments& a) { a.result.lse.data = nullptr; });
  expect_invalid("bfloat16 data aligned to 2 bytes", [](Arguments& a) { shift(a.q, 1); });
  expect_invalid("int32 data aligned to 4 bytes", [](Arguments& a) { shift(a.indices, 2); });
  expect_invalid("out overlaps itself", [](Arguments& a) { a.result.out.strides[1] = 0; });
  expect_invalid("out overlaps q", [](Arguments& a) { a.q.data = a.result.out.data; });
  expect_invalid("lse overlaps sink",
                 [](Arguments& a) { a.options.sink->data = slice(a.result.lse, 0, 1).data; });
  expect_invalid("max_logits overlaps lse",
                 [](Arguments& a) { a.result.max_logits = a.result.lse; });
}

TEST_P(SparseMlaErrors, InterleavedResultsAreLegal) {
  Call call(kGood);
  Array both(DType::kFloat32, {2, 3, 8, 2}, Layout::kContiguous, Array::Role::kResult);
  const Tensor view = both.on(device());
  Arguments arguments = call.arguments(device());
  arguments.result.lse = without_axis(slice(view, 3, 0), 3);
  arguments.result.max_logits = without_axis(slice(view, 3, 1), 3);
  call.run(arguments);
  both.fetch();
  for (std::int64_t row = 0; row < both.rows(); ++row) {
    call.lse.set(row, both.get(2 * row));
    call.max_logits.set(row, both.get(2 * row + 1));
  }
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(SparseMlaErrors, Limits) {
  expect_refused<Unsupported>(Case{.group_heads = 257}, "257 heads, expected at most 256");
  expect_refused<Unsupported>(Case{.picks = 65537}, "65537 entries, expected at most 65536");
}

TEST_P(SparseMlaErrors, ShapeAndWorkspaceNeedNoData) {
  Call call({.omit_batch = true});
  auto [q, kv, indices, result, options] = call.arguments(device());
  const std::size_t bytes = sparse_mla_workspace_bytes(q, kv, indices, result, options);
  q.data = kv.data = indices.data = result.out.data = result.lse.data = nullptr;
  EXPECT_EQ(sparse_mla_out_shape(q, kv, indices, options), (Dims{2, 16, 512}));
  EXPECT_EQ(sparse_mla_workspace_bytes(q, kv, indices, result, options), on_gpu() ? bytes : 0);
}

TEST_P(SparseMlaErrors, CheckModeRefusesValuesOutOfRange) {
  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  Case spec = kGood;
  spec.index_dtype = DType::kInt64;
  spec.indices_layout = spec.options_layout = Layout::kReversed;
  Call call(spec);
  for (std::int64_t query = 0; query < call.lengths.size(); ++query)
    call.lengths.set_integer(query, 0);
  // Only the last query has entries, and only its first counts.
  const std::int64_t last_query = call.lengths.size() - 1;
  const std::int64_t last_list = call.indices.size() - spec.picks;
  call.lengths.set_integer(last_query, 1);
  Random random(1);
  call.kv.fill_normal(random);
  call.indices.set_integer(last_list + 1, 12345);

  for (const std::int64_t index : {std::int64_t{-2}, spec.keys, std::int64_t{1} << 32}) {
    call.indices.set_integer(last_list, index);
    expect_refused(call, "indices holds " + std::to_string(index) +
                             " at entry 0 for query 2 of sequence 1, group 1");
  }
  call.indices.set_integer(last_list, -1);
  call.run(device());
  EXPECT_TRUE(matches_reference(call));

  for (const std::int64_t length : {std::int64_t{-1}, spec.picks + 1}) {
    call.lengths.set_integer(last_query, length);
    expect_refused(call, "lengths holds " + std::to_string(length));
  }
  const ScopedVariable not_checking("SPARSETILE_CHECK", "0");
  call.run(device());
  EXPECT_TRUE(matches_reference(call));
}

SPARSETILE_TEST_ON(SparseMlaErrors, Backend::kCpu, Backend::kGpu);

using SparseMlaGpuErrors = SparseMlaErrors;

TEST_P(SparseMlaGpuErrors, Limits) {
  expect_refused<Unsupported>(Case{.dtype = DType::kFloat32}, "float32");
  expect_refused<Unsupported>(Case{.head_dim = 608}, "608");
  expect_refused<Unsupported>(Case{.head_dim = 520}, "520");
  expect_refused<Unsupported>(Case{.value_dim = 544}, "544");
  expect_refused<Unsupported>(Case{.value_dim = 100}, "100");
}

TEST_P(SparseMlaGpuErrors, Workspace) {
  Call call({.q_layout = Layout::kMisaligned});
  const Arguments a = call.arguments(device());
  const std::size_t bytes = sparse_mla_workspace_bytes(a.q, a.kv, a.indices, a.result, a.options);
  ASSERT_GT(bytes, 0);
  const gpu::Buffer buffer(0, bytes + 8);
  const auto expect_bad = [&](const Context& context, std::string_view text) {
    const auto run = [&] { sparse_mla(a.q, a.kv, a.indices, a.result, a.options, context); };
    EXPECT_TRUE(refuses<InvalidArgument>(run, "sparse_mla: ", text));
    expect_untouched(call);
  };
  expect_bad({nullptr, nullptr, bytes}, "the workspace has 0 bytes");
  expect_bad({nullptr, buffer.data(), bytes - 1}, "expected at least " + std::to_string(bytes));
  expect_bad({nullptr, static_cast<char*>(buffer.data()) + 8, bytes}, "aligned to 16 bytes");
}

SPARSETILE_TEST_ON(SparseMlaGpuErrors, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
