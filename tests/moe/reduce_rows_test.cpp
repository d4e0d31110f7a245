#include "sparsetile/reduce_rows.h"

#include <cmath>
#include <limits>

#include "core/half.h"
#include "core/tensor.h"
#include "cpu/kernels.h"
#include "moe/reduce_problem.h"
#include "moe/rows_call.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/array.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

/// Sums whose bits depend on the order, the fusing, the rounding and the treatment of NaN.
void expect_hard_cases(Device device, DType dtype, std::int64_t hidden) {
  const bool is_bfloat16 = dtype == DType::kBFloat16;
  const float half_ulp = is_bfloat16 ? 0x1p-8F : 0x1p-11F;
  const float tiny = is_bfloat16 ? 0x1p-133F : 0x1p-24F;
  struct Case {
    float bias;
    float first;
    float weight;
    float second;
    std::uint16_t expected;
  };
  const auto bits = [&](float value) {
    return is_bfloat16 ? float_to_bfloat16(value) : float_to_float16(value);
  };
  const std::vector<Case> cases{
      {1, half_ulp, 0, 0, bits(1)},
      {1 + 2 * half_ulp, half_ulp, 0, 0, bits(1 + 4 * half_ulp)},
      {1, half_ulp, 1, half_ulp, bits(1 + 2 * half_ulp)},
      {0x1p15F, 0x1p-10F, -1, 0x1p15F, 0},
      {-0x1.8p11F, 0, 0x1.000002p10F, 3, bits(0x1.8p-12F)},
      {-0.0F, -0.0F, 1, -0.0F, 0x8000},
      {tiny, tiny, 1, tiny, 3},
      {0, 0, 3e38F, 2, bits(kInfinity)},
      {kInfinity, 0, -1, kInfinity, 0x7FFF},
      {0, -std::nanf("5"), 1, 0, 0x7FFF},
  };
  const std::int64_t tokens = std::ssize(cases);
  Array rows(dtype, {2 * tokens, hidden}, Layout::kContiguous);
  Array sources(DType::kInt32, {tokens, 2}, Layout::kContiguous);
  Array weights(DType::kFloat32, {tokens, 2}, Layout::kContiguous);
  Array out(dtype, {tokens, hidden}, Layout::kContiguous, Array::Role::kResult);
  for (std::int64_t token = 0; token < tokens; ++token) {
    const Case& at = cases[token];
    out.set_row(token, std::vector(hidden, at.bias));
    for (const std::int64_t i : {2 * token, 2 * token + 1}) {
      rows.set_row(i, std::vector(hidden, i % 2 == 0 ? at.first : at.second));
      sources.set_integer(i, i);
      weights.set(i, i % 2 == 0 ? 1 : at.weight);
    }
  }
  const Tensor in_place = out.on(device);
  moe::reduce_rows(rows.on(device), sources.on(device), in_place,
                   {.weights = weights.on(device), .bias = in_place});
  out.fetch();
  const std::vector<unsigned char> bytes = out.bytes();
  for (std::int64_t i = 0; i < out.size(); ++i) {
    ASSERT_EQ(bytes[2 * i] | bytes[2 * i + 1] << 8, cases[i / hidden].expected)
        << to_string(dtype) << ", case " << i / hidden << ", column " << i % hidden;
  }
}

class ReduceRows : public BackendTest {};

TEST_P(ReduceRows, GivesTheBitsOfItsDefinition) {
  for (int seed = 0; seed < seeds(16, 60); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool aligned = seed % 4 != 0;
    const DType dtype = !on_gpu() && random.one_in(3)
                            ? DType::kFloat32
                            : random.pick({DType::kBFloat16, DType::kFloat16});
    RowsCall call(random_sizes(aligned, random), dtype, aligned, random);
    call.run(device());
    call.expect_exact();
  }
}

TEST_P(ReduceRows, GivesEachWarpWholeTokensWhenThereAreMany) {
  Random random(1);
  RowsCall call({9, 300, 3, 1800}, DType::kBFloat16, true, random);
  call.max_sms = 1;
  call.run(device());
  call.expect_exact();
}

TEST_P(ReduceRows, CutsVeryWideRows) {
  Random random(2);
  RowsCall call({3, 2, 2, 70008}, DType::kBFloat16, true, random);
  call.run(device());
  call.expect_exact();
}

TEST_P(ReduceRows, RoundsOnceAndFuses) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const std::int64_t hidden : {168, 169}) expect_hard_cases(device(), dtype, hidden);
  }
}

TEST_P(ReduceRows, TakesEmptyArrays) {
  for (const Sizes& sizes : {Sizes{0, 3, 2, 8}, {3, 0, 2, 8}, {3, 3, 0, 8}, {3, 3, 2, 0}}) {
    Random random(3);
    RowsCall call(sizes, DType::kBFloat16, true, random);
    call.run(device());
    call.expect_exact();
  }
}

TEST_P(ReduceRows, RefusesBadCalls) {
  Array rows(DType::kBFloat16, {5, 8}, Layout::kContiguous);
  Array sources(DType::kInt32, {3, 2}, Layout::kContiguous);
  Array out(DType::kBFloat16, {3, 8}, Layout::kContiguous, Array::Role::kResult);
  sources.set_integer(3, 5);
  const Tensor r = rows.on(device());
  const Tensor s = sources.on(device());
  const Tensor o = out.on(device());
  const auto refused = [](const Tensor& rows, const Tensor& sources, const Tensor& out,
                          const moe::ReduceRowsOptions& options, std::string_view text) {
    return refuses<InvalidArgument>([&] { moe::reduce_rows(rows, sources, out, options); },
                                    "reduce_rows", text);
  };
  EXPECT_TRUE(refused(with_unit_axis(r, 0), s, o, {}, "expected [N, hidden]"));
  EXPECT_TRUE(refused(s, s, o, {}, "rows"));
  EXPECT_TRUE(refused(r, r, o, {}, "sources"));
  EXPECT_TRUE(refused(r, s, r, {}, "out has shape [5, 8]"));
  EXPECT_TRUE(refused(o, s, o, {}, "out"));
  EXPECT_TRUE(refused(r, s, o, {.weights = r}, "weights has shape [5, 8]"));
  EXPECT_TRUE(refused(r, s, o, {.bias = r}, "bias has shape [5, 8]"));
  EXPECT_TRUE(refused(r, s, o, {.max_sms = 0}, "max_sms is 0"));
  Tensor long_lists = s;
  long_lists.shape[1] = 65537;
  EXPECT_TRUE(refuses<Unsupported>([&] { moe::reduce_rows(r, long_lists, o); }, "reduce_rows",
                                   "at most 65536"));
  const ScopedVariable check("SPARSETILE_CHECK", "1");
  EXPECT_TRUE(refused(r, s, o, {}, "sources holds 5 at entry 1 for token 1"));
  out.fetch();
  EXPECT_TRUE(out.is_all_poison());
}

SPARSETILE_TEST_ON(ReduceRows, Backend::kCpu, Backend::kGpu);

class ReduceRowsPlainLoads : public BackendTest {};

TEST_P(ReduceRowsPlainLoads, GiveTheSameBits) {
  for (int seed = 0; seed < seeds(6, 30); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    RowsCall call(random_sizes(true, random), DType::kBFloat16, true, random);
    moe::reduce_rows_on_gpu({call.rows.on(device()), call.sources.on(device()),
                             call.out.on(device()), call.options(device())},
                            moe::ReducePath::kVectors, nullptr);
    call.out.fetch();
    call.expect_exact();
  }
}

SPARSETILE_TEST_ON(ReduceRowsPlainLoads, Backend::kGpu);

TEST(ReduceRowsOnCpu, GivesTheSameBitsWithEveryInstructionSet) {
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    SCOPED_TRACE(kernels.name);
    cpu::use_kernels(kernels);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      Random random(4);
      RowsCall call({9, 5, 8, 1000}, dtype, true, random);
      call.run({});
      call.expect_exact();
      if (dtype != DType::kFloat32) expect_hard_cases({}, dtype, 169);
    }
  }
  cpu::use_kernels(cpu::supported_kernels().front());
}

}  // namespace
}  // namespace sparsetile::test
