// Each operation at awkward values, on both back ends. A block stands for one pair of operands and
// a head for one operation, and the block is full if the operation gives what a table expects.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "mask/blocks.h"
#include "mask/python.h"
#include "support/accuracy.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

using In = const Expression&;

template <class T>
struct Trial {
  std::string name;
  std::function<Expression(In a, In b)> traced;
  std::function<T(T a, T b)> expected;
};

class MaskArithmetic : public BackendTest {
 protected:
  /// `T` is int64 or double. The operands are stored as `Stored`.
  template <class T, class Stored>
  static void check(const std::vector<Trial<T>>& trials, const std::vector<Stored>& values,
                    DType dtype) {
    if (seeds(0, 1) == 0) GTEST_SKIP() << "the host model would run the CPU's own arithmetic";
    constexpr bool kExact = std::is_integral_v<T>;
    const std::int64_t count = std::ssize(values);
    std::vector<T> results;
    for (const Trial<T>& trial : trials) {
      for (const Stored a : values) {
        for (const Stored b : values) results.push_back(trial.expected(a, b));
      }
    }
    const PlainArray operands(values, dtype, device());
    const PlainArray expected(results, kExact ? DType::kInt64 : DType::kFloat64,
                              {std::ssize(trials), count, count}, device());
    const MaskFunction agrees([&](In, In h, In q, In kv) {
      const Table operand(operands.tensor());
      const Expression a = operand[q >> 4];
      const Expression b = operand[kv >> 4];
      Expression got = 0;
      for (std::size_t i = 0; i < trials.size(); ++i)
        got = math::where(h == i, trials[i].traced(a, b), got);
      const Expression want = Table(expected.tensor())(h, q >> 4, kv >> 4);
      if (kExact) return got == want;
      // NOLINTNEXTLINE(misc-redundant-expression): NaN
      const Expression both_nan = (got != got) & (want != want);
      const Expression error = math::abs(got - want) / (math::abs(want) + 0.1);
      return (got == want) | both_nan | (error <= 1e-5);
    });
    const Kinds kinds =
        built_kinds(agrees, {1, std::ssize(trials), 16 * count, 16 * count, {16, 16}}, device());
    for (std::int64_t i = 0; i < std::ssize(kinds); ++i) {
      EXPECT_EQ(kinds[i], 2) << trials[i / count / count].name << " of "
                             << values[i / count % count] << " and " << values[i % count]
                             << " is not " << results[i];
    }
  }
};

std::vector<Trial<std::int64_t>> integer_trials() {
  using python::of_integers;
  std::vector<Trial<std::int64_t>> trials{
      {"abs, neg", [](In a, In b) { return math::abs(a) + -b; },
       [](auto a, auto b) { return of_integers("sub", a < 0 ? -python::Wide{a} : a, b); }},
      {"invert", [](In a, In b) { return ~a ^ ~(b > 0); },
       [](auto a, auto b) { return ~a ^ (b <= 0); }},
      {"by numbers", [](In a, In b) { return math::floor_divide(a, 8) ^ b % 8 ^ a % -3; },
       [](auto a, auto b) {
         return of_integers("floordiv", a, 8) ^ of_integers("mod", b, 8) ^
                of_integers("mod", a, -3);
       }},
      {"a clamp that is compared with its bound",
       [](In a, In b) {
         // Unlike a number, `false` is a zero that the compiler sees.
         const Expression clamped = math::maximum(math::minimum(a, b), false);
         return clamped ^ (clamped == b);
       },
       [](std::int64_t a, std::int64_t b) {
         const std::int64_t clamped = std::max<std::int64_t>(std::min(a, b), 0);
         return clamped ^ (clamped == b ? 1 : 0);
       }},
      {"pow", [](In a, In b) { return math::pow(a, b % 4) ^ math::pow(b, 3); },
       [](std::uint64_t a, std::uint64_t b) {
         std::uint64_t power = 1;
         for (std::uint64_t i = 0; i < b % 4; ++i) power *= a;
         return static_cast<std::int64_t>(power ^ b * b * b);
       }}};
  for (const char* name : {"add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or",
                           "xor", "minimum", "maximum", "eq", "ne", "lt", "le", "gt", "ge"}) {
    trials.push_back({name,
                      [=](In a, In b) {
                        return Expression::step(name, {a, b});
                      },
                      [=](auto a, auto b) { return of_integers(name, a, b); }});
  }
  return trials;
}

TEST_P(MaskArithmetic, Integers) {
  check(integer_trials(), std::vector<std::int64_t>{0, -1, 3, -7, 64, INT64_MIN, INT64_MAX},
        DType::kInt64);
}

TEST_P(MaskArithmetic, IntegersDoNotWrapAt32Bits) {
  check(integer_trials(), std::vector<std::int32_t>{0, -1, 3, -7, 33, INT32_MIN, INT32_MAX},
        DType::kInt32);
}

TEST_P(MaskArithmetic, Floats) {
  const auto modulo = [](double a, double b) {
    const double rest = std::fmod(a, b);
    return rest * b < 0 ? rest + b : rest;
  };
  const auto unary = [](const char* name, double (*function)(double)) {
    return Trial<double>{name, [=](In a, In b) { return Expression::step(name, {a + b}); },
                         [=](double a, double b) { return function(static_cast<float>(a + b)); }};
  };
  const std::vector<Trial<double>> trials{
      {"truediv", [](In a, In b) { return a / b; }, std::divides<>()},
      {"mod", [](In a, In b) { return a % b; }, modulo},
      {"floordiv", math::floor_divide,
       [=](double a, double b) {
         return b == 0                              ? a / b
                : std::isinf(b) && std::isfinite(a) ? -double(a * b < 0)
                                                    : std::round((a - modulo(a, b)) / b);
       }},
      {"pow", math::pow, [](double a, double b) { return std::pow(a, b); }},
      {"powers by numbers", [](In a, In b) { return math::pow(a, -2) * math::pow(b, 0.5); },
       [](double a, double b) { return std::sqrt(b) / (a * a); }},
      {"minimum", math::minimum,
       [](double a, double b) { return std::isnan(b) ? b : std::min(a, b); }},
      {"maximum", math::maximum,
       [](double a, double b) { return std::isnan(b) ? b : std::max(a, b); }},
      {"int", [](In a, In b) { return to_integer(a * b); },
       [](double a, double b) { return python::to_integer(static_cast<float>(a * b)); }},
      {"comparisons", [](In a, In b) { return (a < b) + 2 * (a >= b) + 4 * (a != b) + 8 * !a; },
       [](double a, double b) { return (a < b) + 2 * (a >= b) + 4 * (a != b) + 8 * (a == 0); }},
      unary("floor", std::floor),
      unary("ceil", std::ceil),
      unary("sqrt", std::sqrt),
      unary("exp", std::exp),
      unary("exp2", std::exp2),
      unary("log", std::log),
      unary("log2", std::log2),
      unary("tanh", std::tanh),
      unary("sin", std::sin),
      unary("cos", std::cos),
      unary("abs", std::fabs)};
  check(trials, std::vector<float>{0, 1, 0.1F, -3, 7.25F, kInfinity, kNaN}, DType::kFloat32);
}

TEST_P(MaskArithmetic, PowersOfTwoAreExact) {
  const MaskFunction exact([](In, In h, In q, In) {
    const Expression power = math::where(q < 0, 1.0 / (1 << -q), 1 << q);
    return math::where(h == 0, math::exp2(q) == power,
                       math::where(h == 1, math::log2(power) == q, math::pow(2.0, q) == power));
  });
  EXPECT_EQ(built_kinds(exact, {1, 3, 120, 1}, device(), -60), Kinds(3, 2));
}

TEST_P(MaskArithmetic, TablesOfEveryType) {
  const auto table = [](const auto& values, DType dtype) {
    return PlainArray(values, dtype, device());
  };
  const std::array tables{table(std::vector<std::uint8_t>{0, 1, 255}, DType::kBool),
                          table(std::vector<std::uint8_t>{0, 1, 255}, DType::kUInt8),
                          table(std::vector<std::int8_t>{0, 1, -128}, DType::kInt8),
                          table(std::vector<std::int16_t>{0, 1, -300}, DType::kInt16),
                          table(std::vector<std::uint16_t>{0, 0x3F80, 0xC020}, DType::kBFloat16),
                          table(std::vector<std::uint16_t>{0, 0x3C00, 0x8003}, DType::kFloat16),
                          table(std::vector<std::uint16_t>{0, 0x3C00, 0xFC00}, DType::kFloat16),
                          table(std::vector<double>{0, 1, 0.1}, DType::kFloat64)};
  const std::array<double, 8> last{1, 255, -128, -300, -2.5, -0x3p-24, -kInfinity, 0.1};
  const MaskFunction agrees([&](In, In h, In q, In) {
    const Expression index = (q >> 4) - 5;  // From -5 to 4.
    const Expression place = math::where((index == 1) | (index == -2), 1,
                                         math::where((index == 0) | (index < -2), 0, 2));
    Expression right = false;
    for (std::size_t i = 0; i < tables.size(); ++i) {
      const Expression want = math::where(place == 2, last.at(i), place);
      right = right | ((h == i) & (Table(tables.at(i).tensor())[index] == want));
    }
    return right;
  });
  EXPECT_EQ(built_kinds(agrees, {1, 8, 160, 16, {16, 16}}, device(), 0), Kinds(80, 2));
}

SPARSETILE_TEST_ON(MaskArithmetic, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
