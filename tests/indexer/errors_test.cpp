// Bad calls get a typed error that names the cause, and write nothing.

#include <functional>

#include "indexer/call.h"
#include "sparsetile/error.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

constexpr IndexCase kFlat{.queries = 2, .heads = 4, .columns = 40, .windows = WindowKind::kRandom};
constexpr IndexCase kPaged{.form = KeyForm::kPaged, .sequences = 2, .heads = 4, .columns = 128};
constexpr IndexCase kRagged{.form = KeyForm::kRagged, .sequences = 2, .queries = 3, .heads = 4};

class IndexerErrors : public BackendTest {
 protected:
  using Spoil = std::function<void(IndexArguments&)>;

  template <class ErrorType = InvalidArgument>
  static void expect_refused(IndexCall& call, std::string_view text, const Spoil& spoil = {}) {
    IndexArguments arguments = call.arguments(device());
    if (spoil) spoil(arguments);
    Array scores = call.new_scores();
    EXPECT_TRUE(
        refuses<ErrorType>([&] { run_index_scores(arguments, scores); }, "index_scores: ", text));
    scores.fetch();
    EXPECT_TRUE(scores.is_all_poison());
    Array picks = call.new_picks();
    EXPECT_TRUE(
        refuses<ErrorType>([&] { run_select_tokens(arguments, picks); }, "select_tokens: ", text));
    picks.fetch();
    EXPECT_EQ(picks.get_integer(0), kUnwrittenPick);
  }

  template <class ErrorType = InvalidArgument>
  static void expect_refused(const IndexCase& spec, std::string_view text,
                             const Spoil& spoil = {}) {
    IndexCall call(spec);
    expect_refused<ErrorType>(call, text, spoil);
  }
};

Tensor& flat(IndexArguments& arguments) { return std::get<Tensor>(arguments.k); }
Pages& pages(IndexArguments& arguments) { return std::get<Pages>(arguments.k); }

TEST_P(IndexerErrors, Types) {
  expect_refused(kFlat, "q is int32", [](IndexArguments& a) { a.q.dtype = DType::kInt32; });
  expect_refused(kFlat, "k is uint8, expected float8_e4m3fn",
                 [](IndexArguments& a) { flat(a).dtype = DType::kUInt8; });
  expect_refused(kFlat, "weights is int32",
                 [](IndexArguments& a) { a.weights.dtype = DType::kInt32; });
  expect_refused(kFlat, "k_scale is int32",
                 [](IndexArguments& a) { a.options.k_scale->dtype = DType::kInt32; });
  expect_refused(kFlat, "ends is float32",
                 [](IndexArguments& a) { a.options.ends->dtype = DType::kFloat32; });
  expect_refused(kPaged, "block_table is float32",
                 [](IndexArguments& a) { a.options.block_table->dtype = DType::kFloat32; });
  expect_refused(kPaged, "k has fp8_index pages, expected plain",
                 [](IndexArguments& a) { a.q.dtype = DType::kBFloat16; });
}

TEST_P(IndexerErrors, Shapes) {
  expect_refused(kFlat, "q has shape [4, 128]",
                 [](IndexArguments& a) { a.q = without_axis(a.q, 0); });
  expect_refused(kFlat, "has head size 64, expected 128",
                 [](IndexArguments& a) { flat(a).shape[1] = 64; });
  expect_refused(kFlat, "weights has shape [2, 3]",
                 [](IndexArguments& a) { a.weights.shape[1] = 3; });
  expect_refused(kFlat, "k_scale has shape [39]",
                 [](IndexArguments& a) { a.options.k_scale->shape[0] = 39; });
  expect_refused(kFlat, "starts has shape [1]",
                 [](IndexArguments& a) { a.options.starts->shape[0] = 1; });
  expect_refused(kPaged, "block_table has shape [1, 2], expected [2, P]",
                 [](IndexArguments& a) { a.options.block_table->shape[0] = 1; });
  expect_refused(kRagged, "expected [1, P]",
                 [](IndexArguments& a) { a.options.q_starts->shape[0] = 2; });
  expect_refused(kPaged, "expected at least 8580 bytes",
                 [](IndexArguments& a) { pages(a).page_size = 65; });
}

TEST_P(IndexerErrors, OptionsOfAnotherForm) {
  expect_refused(kFlat, "block_table is given with flat keys",
                 [](IndexArguments& a) { a.options.block_table = a.options.ends; });
  expect_refused(kPaged, "k_scale is given with pages",
                 [](IndexArguments& a) { a.options.k_scale = a.weights; });
  expect_refused(kPaged, "block_table is not given",
                 [](IndexArguments& a) { a.options.block_table.reset(); });
  expect_refused(kRagged, "expected [B, S, H, D] with pages",
                 [](IndexArguments& a) { a.options.q_starts.reset(); });
}

TEST_P(IndexerErrors, Limits) {
  expect_refused<Unsupported>({.heads = 129}, "129 heads, expected at most 128");
  expect_refused<Unsupported>(kFlat, "4194305 scores, expected at most 4194304",
                              [](IndexArguments& a) {
                                flat(a).shape[0] = (1 << 22) + 1;
                                a.options.k_scale.reset();
                              });
  if (!on_gpu()) return;
  expect_refused<Unsupported>({.dtype = DType::kFloat32}, "q is float32");
  expect_refused<Unsupported>({.dtype = DType::kFloat16, .head_dim = 257}, "at most 256");
}

TEST_P(IndexerErrors, ValuesOutOfRangeWhenChecked) {
  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  IndexCall windows(kFlat);
  windows.ends.set_integer(1, 41);
  expect_refused(windows, "ends holds 41 for row 1");
  IndexCall table(kPaged);
  table.block_table.set_integer(3, 6);
  expect_refused(table, "block_table holds 6 at entry 1 of sequence 1");
  IndexCall ragged(kRagged);
  ragged.q_starts.set_integer(1, 7);
  expect_refused(ragged, "q_starts holds 7 at entry 1");

  // The table entries that no window reaches hold numbers out of range.
  IndexCall good({.form = KeyForm::kRagged,
                  .sequences = 4,
                  .heads = 4,
                  .page_size = 8,
                  .windows = WindowKind::kRandom});
  Array scores = good.new_scores();
  run_index_scores(good.arguments(device()), scores);
  EXPECT_TRUE(good.are_right(scores));
}

TEST_P(IndexerErrors, TopK) {
  Array scores(DType::kFloat32, {2, 9}, Layout::kContiguous);
  Array picks = unwritten_picks({2, 3});
  const Tensor in = scores.on(device());
  const Tensor out = picks.on(device());
  const auto invalid = [](std::string_view text, const std::function<void()>& call) {
    return refuses<InvalidArgument>(call, "top_k: ", text);
  };
  EXPECT_TRUE(invalid("k is -1", [&] { top_k(in, -1, out); }));
  EXPECT_TRUE(invalid("picks has shape [2, 3], expected [2, 4]", [&] { top_k(in, 4, out); }));
  EXPECT_TRUE(invalid("scores is int32", [&] { top_k(out, 3, out); }));
  EXPECT_TRUE(invalid("picks is float32", [&] { top_k(in, 9, in); }));
  EXPECT_TRUE(invalid("ends has shape [2, 3]", [&] { top_k(in, 3, out, {.ends = out}); }));
  EXPECT_TRUE(refuses<Unsupported>([&] { top_k(in, 65537, out); }, "top_k: ", "at most 65536"));
  picks.fetch();
  EXPECT_EQ(picks.bytes(), unwritten_picks({2, 3}).bytes());
}

TEST_P(IndexerErrors, ScratchIsBoundedAndRequired) {
  IndexCall call({.columns = 1});
  IndexArguments a = call.arguments(device());
  Array array = call.new_picks();
  Tensor picks = array.on(device());
  if (on_gpu()) {
    EXPECT_TRUE(refuses<InvalidArgument>([&] { select_tokens(a.q, a.k, a.weights, 32, picks); },
                                         "select_tokens: ", "workspace"));
  }
  for (const std::int64_t rows : {1, 15, 64, 65, 130, 4096, 1 << 20}) {
    for (const std::int64_t columns : {1000, 262144, 520000, 900000, 1 << 20, 1 << 22}) {
      a.q.shape[0] = a.weights.shape[0] = picks.shape[0] = rows;
      flat(a).shape[0] = columns;
      picks.shape[1] = 65536;
      EXPECT_LE(select_tokens_workspace_bytes(a.q, a.k, a.weights, 65536, picks), 256U << 20);
    }
  }
}

SPARSETILE_TEST_ON(IndexerErrors, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
