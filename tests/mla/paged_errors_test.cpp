// Bad calls over pages get a typed error that names the cause, and write nothing.

#include <functional>

#include "core/tensor.h"
#include "mla/paged_call.h"
#include "sparsetile/error.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

using enum Addressing;

/// Two ragged sequences of 32 tokens in 5 pages of 16, with all that a call can have.
PagedCase good_case(Addressing addressing) {
  PagedCase spec =
      plain_paged_case({DType::kBFloat16, 576, 512, 16, true, PageFormat::kFp8V32}, addressing);
  spec.source.pool.page_size = 16;
  spec.source.pool.rank = 2;
  spec.source.tokens = 32;
  spec.source.picks = 10;
  spec.queries.causal = true;
  spec.make_ragged({2, 1}, 1);
  if (addressing != kDense) spec.extra = spec.source;
  return spec;
}

class PagedMlaErrors : public BackendTest {
 protected:
  using Spoil = std::function<void(PagedArguments&)>;

  static void expect_refused(PagedCall& call, std::string_view text, const Spoil& spoil = {}) {
    PagedArguments arguments = call.arguments(device());
    if (spoil) spoil(arguments);
    EXPECT_TRUE(refuses<InvalidArgument>(
        [&] { call.run(arguments); }, arguments.kv_lengths ? "dense_mla: " : "sparse_mla: ", text));
    call.queries.fetch_results();
    EXPECT_TRUE(call.queries.out.is_all_poison() && call.queries.lse.is_all_poison()) << text;
  }

  static void expect_refused(Addressing addressing, std::string_view text, const Spoil& spoil) {
    PagedCall call(good_case(addressing));
    expect_refused(call, text, spoil);
  }

  /// Refused while `array` holds `value` at `position`.
  static void expect_value_refused(PagedCall& call, Array& array, std::int64_t position,
                                   std::int64_t value, std::string_view text) {
    const std::int64_t before = array.get_integer(position);
    array.set_integer(position, value);
    expect_refused(call, text);
    array.set_integer(position, before);
  }
};

using A = PagedArguments;

Pages& pages(A& a) { return std::get<Pages>(a.kv); }

TEST_P(PagedMlaErrors, PagesTablesAndStarts) {
  const std::vector<std::pair<const char*, Spoil>> spoilers{
      {"format code 7", [](A& a) { pages(a).format = static_cast<PageFormat>(7); }},
      {"has format fp8_index", [](A& a) { pages(a).format = PageFormat::kFp8Index; }},
      {"head size 512, expected 576", [](A& a) { pages(a).format = PageFormat::kFp8V4; }},
      {"expected at least 10496 bytes", [](A& a) { --pages(a).data.shape[1]; }},
      {"has null data", [](A& a) { pages(a).data.data = nullptr; }},
      {"is on cuda:7",
       [](A& a) {
         pages(a).data.device = {DeviceType::kCuda, 7};
       }},
      {"block_table has shape [1, 2], expected [2, P]",
       [](A& a) { a.options.block_table->shape[0] = 1; }},
      {"block_table has shape [2], expected [2, P]",
       [](A& a) { a.options.block_table = without_axis(*a.options.block_table, 1); }},
      {"block_table is uint8", [](A& a) { a.options.block_table->dtype = DType::kUInt8; }},
      {"or q_starts, with block_table", [](A& a) { a.options.q_starts.reset(); }},
      {"expected [T, H, D] with q_starts", [](A& a) { a.q = with_unit_axis(a.q, 0); }},
      {"q_starts has shape [0], expected [B + 1]", [](A& a) { a.options.q_starts->shape[0] = 0; }},
      {"q_starts is float32", [](A& a) { a.options.q_starts->dtype = DType::kFloat32; }},
      {"q is float8_e4m3fn", [](A& a) { a.q.dtype = DType::kFloat8E4M3; }},
      {"out overlaps", [](A& a) { a.result.out.data = pages(a).data.data; }}};
  for (const Addressing addressing : {kTable, kDense}) {
    for (const auto& [text, spoil] : spoilers) expect_refused(addressing, text, spoil);
  }
  expect_refused(kDense, "kv_lengths has shape [1], expected [2]",
                 [](A& a) { a.kv_lengths->shape[0] = 1; });
  expect_refused(kDense, "kv_lengths is float32",
                 [](A& a) { a.kv_lengths->dtype = DType::kFloat32; });
}

TEST_P(PagedMlaErrors, PositionsAndTheSecondSource) {
  const std::vector<std::pair<const char*, Spoil>> spoilers{
      {"expected one with causal and pages", [](A& a) { a.options.q_offset = {}; }},
      {"q_offset has shape [1], expected [2]",
       [](A& a) { std::get<Tensor>(a.options.q_offset).shape[0] = 1; }},
      {"causal is set and indices names slots",
       [](A& a) { a.options.block_table = a.options.extra->block_table = std::nullopt; }},
      {"kv is a tensor, expected pages with block_table",
       [](A& a) { a.kv = without_axis(a.q, 1); }},
      {"kv is float16, expected bfloat16",
       [](A& a) {
         a.kv = Pages{a.q};
         pages(a).data.dtype = DType::kFloat16;
       }},
      {"extra.indices of shape [3, 10] has query count 3",
       [](A& a) { a.options.extra->indices.shape[0] = 3; }},
      {"extra.block_table has shape [1, 2]",
       [](A& a) { a.options.extra->block_table->shape[0] = 1; }},
      {"extra.kv_stride is 0", [](A& a) { a.options.extra->kv_stride = 0; }},
      {"extra.kv of shape [4, 16, 576] has group count 16, expected 1", [](A& a) {
         Tensor lists = with_unit_axis(a.indices, 1);
         lists.shape[1] = 16;
         a.options.extra = Source{a.q, lists};
       }}};
  for (const auto& [text, spoil] : spoilers) expect_refused(kTable, text, spoil);
}

TEST_P(PagedMlaErrors, CheckModeRefusesValuesOutOfRange) {
  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  PagedCall sparse(good_case(kTable));
  SourceArrays& extra = sparse.sources.back();
  expect_value_refused(sparse, sparse.q_starts, 2, 1, "q_starts holds 1 at entry 2");
  expect_value_refused(sparse, sparse.q_starts, 2, 5, "q_starts holds 5 at entry 2");
  expect_value_refused(sparse, extra.indices, 11, 32,
                       "extra.indices holds 32 at entry 1 for query 1");
  expect_value_refused(sparse, extra.table, extra.indices.get_integer(0) / 16, 5,
                       "extra.block_table holds 5");
  // Nothing refers to the list of a padding row.
  extra.indices.set_integer(30, 12345);
  sparse.run(device());
  EXPECT_TRUE(matches_reference(sparse));

  PagedCall dense(good_case(kDense));
  SourceArrays& source = dense.sources.front();
  expect_value_refused(dense, source.kv_lengths, 1, 33, "kv_lengths holds 33 for sequence 1");
  expect_value_refused(dense, source.table, 1, -2,
                       "block_table holds -2 at entry 1 for sequence 0");
  // Nor to the pages past a length.
  source.kv_lengths.set_integer(0, 16);
  source.table.set_integer(1, 12345);
  dense.run(device());
  EXPECT_TRUE(matches_reference(dense));
}

SPARSETILE_TEST_ON(PagedMlaErrors, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
