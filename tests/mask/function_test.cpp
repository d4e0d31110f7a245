// Recording functions, what they compile to, and the CPU's evaluator.

#include <gtest/gtest.h>

#include <cmath>

#include "mask/blocks.h"
#include "mask/cuda.h"
#include "mask/evaluator.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

using In = const Expression&;

std::string source_of(const MaskFunction& function) {
  return mask::cuda_source(&function, nullptr);
}

Tensor table_of(DType dtype, const Dims& shape) {
  return Tensor::contiguous(nullptr, dtype, shape);
}

TEST(MaskFunction, NewNumbersAndTablesCompileNothing) {
  const auto source = [](std::int64_t window, std::int64_t length) {
    return source_of(masks::sliding_window(window) &
                     masks::document(table_of(DType::kInt32, {length})));
  };
  EXPECT_EQ(source(1, 1), source(4096, 100000));
}

TEST(MaskFunction, PositionsNeedOnly32Bits) {
  const MaskFunction neighbourhood([](In, In h, In q, In kv) {
    const Expression rows = math::floor_divide(q, 56) - math::floor_divide(kv, 56);
    return (math::abs(rows) <= 3 + h) & (math::abs(q % 56 - kv % 56) <= 3) & ((q - kv) % 2 == 0);
  });
  EXPECT_EQ(source_of(neighbourhood).find("i64"), std::string::npos);
}

TEST(MaskFunction, ATableOfNoDimensionsIsNotReadThroughABareParameter) {
  const std::int32_t keys = 20;
  const Tensor table = Tensor::contiguous(&keys, DType::kInt32, {});
  const MaskFunction function = masks::prefix(table) & masks::sliding_window(40);
  EXPECT_NE(source_of(function).find("op::Add::of"), std::string::npos) << "NVRTC would hang";
  const MaskShape shape{1, 1, 64, 64, {16, 16}};
  EXPECT_EQ(built_kinds(function, shape, {}),
            expected_kinds(shape, [](auto, auto, auto q, auto kv) {
              return kv < 20 && kv <= q && q - kv < 40;
            }));
}

TEST(MaskFunction, StepsAsText) {
  const std::vector<std::int32_t> ids{0, 0, 0, 1};
  const Tensor table = Tensor::contiguous(ids.data(), DType::kInt32, {4});
  const MaskFunction function("q;kv;table 0 0;table 0 1;eq 2 3;sub 0 1;real 2e1;lt 5 6;and 4 7",
                              {&table, 1});
  const MaskShape shape{1, 1, 64, 64, {16, 16}};
  EXPECT_EQ(built_kinds(function, shape, {}),
            expected_kinds(shape, [](auto, auto, auto q, auto kv) {
              return (q < 3) == (kv < 3) && q - kv < 20;
            }));
}

TEST(MaskFunction, TakesMoreNumbersThanItHasParameters) {
  const MaskFunction function([](In, In, In, In kv) {
    Expression any = false;
    for (int i = 0; i < 100; ++i) any = any || kv == 32 * i;
    return any;
  });
  const MaskShape shape{1, 1, 1, 3300, {16, 16}};
  EXPECT_EQ(built_kinds(function, shape, {}), expected_kinds(shape, [](auto, auto, auto, auto kv) {
              return kv % 32 == 0 && kv < 3200;
            }));
}

TEST(MaskFunction, RefusesStepsThatMakeNoSense) {
  const std::array tables{table_of(DType::kInt32, {3, 4}), table_of(DType::kFloat8E4M3, {})};
  for (const auto& [steps, text] : std::vector<std::pair<const char*, const char*>>{
           {"", "no steps"},
           {"q;erf 0", "\"erf\" is no operation"},
           {"q;add 0", "add has 1 operands, expected 2"},
           {"q;add 0 1", "expected an earlier one"},
           {"integer 99999999999999999999", "fits 64 bits"},
           {"x;bool 0", "reads the score"},
           {"q;kv;truediv 0 1", "end it with a comparison"},
           {"q;real 0.5;and 0 1", "and is given a float"},
           {"q;real 1;table 0 0 1", "a look-up is given a float"},
           {"q;table 0 0", "shape [3, 4] is given 1 indices"},
           {"table 1", "a table is float8_e4m3fn"},
           {"q;table 2 0", "expected one of 2"}}) {
    EXPECT_TRUE(refuses<InvalidArgument>([&, steps = steps] { return MaskFunction(steps, tables); },
                                         "expression", text));
  }
}

TEST(MaskFunction, HasLimits) {
  const std::vector<Tensor> tables(22, table_of(DType::kInt32, {3}));
  EXPECT_NO_THROW(MaskFunction("true", std::span(tables).first(21)));
  EXPECT_TRUE(refuses<Unsupported>([&] { return MaskFunction("true", tables); }, "expression",
                                   "22 tables"));
  const auto endless = [](In, In, In q, In) {
    Expression sum = q;
    for (int i = 0; i < 1000000; ++i) sum = sum + q;
    return sum;
  };
  EXPECT_TRUE(
      refuses<Unsupported>([&] { return MaskFunction(endless); }, "expression", "over 2048 steps"));
}

TEST(Evaluator, IntegersMadeFromTheScoreStayIntegers) {
  const ScoreFunction score(
      [](In x, In, In, In, In) { return ((x > 0) + to_integer(x) - 1) << 1; });
  std::array x{-2.5F, 0.0F, 3.75F};
  mask::Evaluator(score).apply({0, 0, 0, 1, 0, 3}, {x.data(), 3, 1});
  EXPECT_EQ(x, (std::array{-6.0F, -2.0F, 6.0F}));
}

TEST(Evaluator, TakesRectanglesOfAnySizeEitherWayRound) {
  const ScoreFunction score([](In x, In b, In h, In q, In kv) {
    return 30 * math::tanh(x / 30) - math::pow(2, -(h + 1)) * (q % 7 - kv / 100) + b;
  });
  const MaskFunction mask([](In, In h, In q, In kv) { return (q + h) % 5 != kv % 3; });
  mask::Evaluator scorer(score);
  mask::Evaluator masker(mask);
  for (const mask::Rectangle& pairs :
       {mask::Rectangle{1, 2, 10, 3, 5, 300}, {0, 3, 0, 270, 9, 13}, {2, 0, 4, 1, 0, 1}}) {
    for (const bool keys_inner : {true, false}) {
      std::vector<float> x(pairs.queries * pairs.keys);
      const auto input = [](std::int64_t place) {
        return static_cast<float>(place % 201 - 100) / 2;
      };
      for (std::int64_t place = 0; place < std::ssize(x); ++place) x[place] = input(place);
      const mask::Logits logits{x.data(), keys_inner ? pairs.keys : 1,
                                keys_inner ? 1 : pairs.queries};
      scorer.apply(pairs, logits);
      masker.apply(pairs, logits);
      for (std::int64_t n = 0; n < std::ssize(x); ++n) {
        const std::int64_t i = n / pairs.keys;
        const std::int64_t j = n % pairs.keys;
        const std::int64_t place = i * logits.query_stride + j * logits.key_stride;
        const std::int64_t q = pairs.q + i;
        const std::int64_t kv = pairs.kv + j;
        if ((q + pairs.h) % 5 == kv % 3) {
          ASSERT_EQ(x[place], -kInfinity);
          continue;
        }
        const double bias = std::pow(2.0, -(pairs.h + 1)) * (q % 7 - kv / 100.0);
        ASSERT_NEAR(x[place], 30 * std::tanh(input(place) / 30.0) - bias + pairs.b, 1e-5);
      }
    }
  }
}

}  // namespace
}  // namespace sparsetile::test
