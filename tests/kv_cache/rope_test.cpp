// Rope::apply against float64. The Python tests compare each type's frequencies with transformers'.

#include "sparsetile/rope.h"

#include <algorithm>
#include <limits>

#include "kv_cache/naive.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/array.h"
#include "support/backend.h"

namespace sparsetile::test::kv {
namespace {

class Rotating : public BackendTest {
 protected:
  static testing::AssertionResult rotates_right(const NaiveRope& naive, std::int64_t head_dim,
                                                std::int64_t furthest, Random& random) {
    const DType dtype = random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
    const Dims shape{random.between(1, seeds(4, on_gpu() ? 200 : 20)), random.pick({1, 3, 20}),
                     head_dim};
    const bool in_place = random.one_in(3);
    Array x(dtype, shape, in_place ? result_layout(random) : input_layout(random));
    Array out(dtype, shape, result_layout(random), Array::Role::kResult);
    Array positions(random.pick({DType::kInt32, DType::kInt64}), {shape[0]}, input_layout(random));
    x.fill_normal(random);
    for (std::int64_t t = 0; t < shape[0]; ++t) {
      positions.set_integer(t, random.between(-2, furthest));
    }
    std::int64_t length = 1;
    std::vector<std::vector<float>> rows;
    for (std::int64_t row = 0; row < x.rows(); ++row) {
      length = std::max(length, positions.get_integer(row / shape[1]) + 1);
      rows.push_back(x.row(row));
    }
    std::optional<std::int64_t> given;
    if (random.one_in(2)) given = length = random.between(0, furthest);

    const Tensor source = x.on(device());
    naive.rope(head_dim).apply(source, positions.on(device()), in_place ? source : out.on(device()),
                               given);
    Array& result = in_place ? x : out;
    result.fetch();
    Accuracy accuracy(dtype);
    for (std::int64_t row = 0; row < x.rows(); ++row) {
      const Numbers exact = naive.rotated({rows[row].begin(), rows[row].end()},
                                          positions.get_integer(row / shape[1]), length);
      for (std::int64_t i = 0; i < head_dim; ++i) {
        const std::int64_t at = row * head_dim + i;
        accuracy.add(at, result.get(at), static_cast<float>(exact[i]), exact[i]);
      }
    }
    if (!result.is_poison_outside()) return testing::AssertionFailure() << "wrote outside out";
    return accuracy.holds();
  }
};

TEST_P(Rotating, RandomCalls) {
  for (int seed = 0; seed < seeds(30, 80); ++seed) {
    Random random(seed);
    const std::int64_t head_dim = random.pick({2, 7, 64, 100, 128, 576});
    const NaiveRope naive = NaiveRope::random(head_dim, random);
    ASSERT_TRUE(rotates_right(naive, head_dim, random.pick({20, 200, 2'000'000'000}), random))
        << "seed " << seed;
  }
}

SPARSETILE_TEST_ON(Rotating, Backend::kCpu, Backend::kGpu);

TEST(RopeErrors, Parameters) {
  const auto refused = [](std::int64_t head_dim, const RopeParameters& parameters,
                          std::string_view text) {
    return refuses<InvalidArgument>([&] { Rope(head_dim, parameters); }, "Rope", text);
  };
  EXPECT_TRUE(refused(0, {}, "head_dim is 0"));
  EXPECT_TRUE(refused(7, {}, "whole pairs"));
  EXPECT_TRUE(refused(8, {.rope_type = "axial"}, "rope_type is 'axial'"));
  EXPECT_TRUE(refused(8, {.rope_theta = std::numeric_limits<double>::infinity()}, "rope_theta"));
  EXPECT_TRUE(refused(8, {.partial_rotary_factor = 1.5}, "partial_rotary_factor is 1.5"));
  EXPECT_TRUE(refused(8, {.rope_type = "linear"}, "factor is not given"));
  EXPECT_TRUE(refused(8, {.rope_type = "linear", .factor = 0}, "factor is 0"));
  EXPECT_TRUE(refused(8, {.rope_type = "dynamic", .factor = 2}, "max_position_embeddings"));
  EXPECT_TRUE(refused(8, {.rope_type = "longrope", .original_max_position_embeddings = 9},
                      "long_factor has 0 numbers, expected 4"));
  EXPECT_TRUE(refuses<Unsupported>([] { Rope(578); }, "Rope", "at most 576"));
}

TEST(RopeErrors, Arrays) {
  Array x(DType::kFloat32, {3, 2, 8}, Layout::kContiguous);
  Array positions(DType::kInt32, {3}, Layout::kContiguous);
  const Tensor rows = x.on({});
  const Tensor at = positions.on({});
  const auto refused = [](std::int64_t head_dim, const Tensor& in, const Tensor& where,
                          const Tensor& out, std::string_view text) {
    return refuses<InvalidArgument>([&] { Rope(head_dim).apply(in, where, out); }, "apply_rope",
                                    text);
  };
  EXPECT_TRUE(refused(16, rows, at, rows, "expected [T, H, 16]"));
  EXPECT_TRUE(refused(8, rows, slice(at, 0, 0), rows, "positions has shape [1]"));
  EXPECT_TRUE(refused(8, rows, rows, rows, "positions is float32"));
  Tensor shifted = rows;
  shifted.data = static_cast<float*>(rows.data) + 2;
  EXPECT_TRUE(refused(8, rows, at, shifted, "out overlaps x"));
}

}  // namespace
}  // namespace sparsetile::test::kv
