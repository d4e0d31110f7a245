// Bounds never misjudge a block: random functions against an interpreter that asks every pair.

#include <gtest/gtest.h>

#include "mask/blocks.h"
#include "mask/program.h"
#include "mask/python.h"
#include "support/backend.h"
#include "support/random.h"

namespace sparsetile::test {
namespace {

using In = const Expression&;
using Place = std::array<std::int64_t, 4>;  // b, h, q, kv

/// An integer, recorded and as a plain function.
struct Formula {
  Expression traced;
  std::function<std::int64_t(const Place&)> plain;
};

struct Generator {
  Random& random;
  std::array<Expression, 4> arguments;
  const std::vector<std::int32_t>& entries;
  Table table;

  Formula leaf() {
    const std::int64_t which = random.pick({0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4});
    if (which < 4) return {arguments.at(which), [=](const Place& at) { return at[which]; }};
    const auto number =
        random.pick<std::int64_t>({-40, -3, -1, 0, 1, 2, 5, 16, 50, 1 << 24, INT64_MAX});
    return {number, [=](const Place&) { return number; }};
  }

  Formula binary(const char* name, int depth) {
    const Formula a = any(depth - 1);
    const Formula b = any(random.one_in(2) ? depth - 1 : 0);
    return {to_integer(Expression::step(name, {a.traced, b.traced})),
            [=](const Place& at) { return python::of_integers(name, a.plain(at), b.plain(at)); }};
  }

  Formula comparison(int depth) {
    return binary(random.pick({"eq", "ne", "lt", "le", "gt", "ge"}), depth);
  }

  Formula through_floats(const Formula& a, const Formula& b) {
    const Expression ratio = math::minimum(a.traced * 0.37 - 2, 90.5) / b.traced;
    return {to_integer(math::floor(math::sqrt(math::abs(ratio)) + ratio)), [=](const Place& at) {
              const volatile float product = static_cast<float>(a.plain(at)) * 0.37F;  // Not fused.
              const float value = std::min(product - 2, 90.5F) / static_cast<float>(b.plain(at));
              return python::to_integer(std::floor(std::sqrt(std::abs(value)) + value));
            }};
  }

  Formula any(int depth) {
    if (depth == 0) return leaf();
    const std::int64_t choice = random.between(0, 11);
    if (choice < 7) {
      return binary(random.pick({"add", "sub", "sub", "mul", "floordiv", "floordiv", "mod",
                                 "lshift", "rshift", "and", "or", "xor", "minimum", "maximum"}),
                    depth);
    }
    if (choice == 7) return comparison(depth);
    const Formula a = any(depth - 1);
    if (choice == 8) {
      return {math::abs(a.traced), [=](const Place& at) {
                const python::Wide value = a.plain(at);
                return static_cast<std::int64_t>(value < 0 ? -value : value);
              }};
    }
    if (choice == 9) {
      return {
          table[a.traced], [a, &entries = entries](const Place& at) -> std::int64_t {
            const std::int64_t index = a.plain(at);
            const std::int64_t size = std::ssize(entries);
            return entries[std::clamp<std::int64_t>(index < 0 ? index + size : index, 0, size - 1)];
          }};
    }
    const Formula b = any(depth - 1);
    if (choice == 10) return through_floats(a, b);
    const Formula test = comparison(depth);
    return {math::where(test.traced, a.traced, b.traced),
            [=](const Place& at) { return test.plain(at) != 0 ? a.plain(at) : b.plain(at); }};
  }
};

using RandomMaskFunction = BackendTest;

TEST_P(RandomMaskFunction, BlocksAreExact) {
  const int count = on_gpu() ? seeds(2, 6) : 200;
  int varied = 0;
  for (int seed = 0; seed < count; ++seed) {
    Random random(seed);
    std::vector<std::int32_t> entries(60);
    for (std::size_t i = 1; i < entries.size(); ++i) {
      entries[i] =
          random.one_in(15) ? static_cast<std::int32_t>(random.between(-50, 50)) : entries[i - 1];
    }
    const PlainArray table(entries, DType::kInt32, device());
    std::function<std::int64_t(const Place&)> plain;
    const MaskFunction function([&](In b, In h, In q, In kv) {
      Generator generator{random, {b, h, q, kv}, entries, Table(table.tensor())};
      // A GPU compiles each function, so there they are larger and fewer.
      const Formula formula =
          generator.binary(random.pick({"lt", "ge", "le", "eq"}), on_gpu() ? 4 : 3);
      plain = formula.plain;
      return formula.traced;
    });
    const MaskShape shape{random.between(1, 2),
                          1 + seed % 2,
                          random.between(17, 50),
                          random.between(17, 70),
                          {16, 16}};
    const std::int64_t offset = random.pick({0, 0, -20, 1 << 28});
    const Kinds expected = expected_kinds(shape, [&](auto b, auto h, auto q, auto kv) {
      return plain({b, h, q + offset, kv}) != 0;
    });
    ASSERT_EQ(built_kinds(function, shape, device(), offset), expected)
        << "seed " << seed << ": " << function.program().steps;
    varied += std::ranges::min(expected) != std::ranges::max(expected) ? 1 : 0;
  }
  EXPECT_GE(varied, count / 5) << "the functions are too plain to show anything";
}

SPARSETILE_TEST_ON(RandomMaskFunction, Backend::kCpu, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
