#include "sparsetile/merge.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/tensor.h"
#include "merge/kernels/params.h"
#include "merge/state.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/array.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

struct Row {
  std::vector<double> out;
  /// The sum of the terms' magnitudes, which bounds the error of a float32 sum.
  std::vector<double> magnitude;
  double lse = -kInfinity;
};

Row reference(const std::vector<State>& parts, std::int64_t number) {
  const std::vector<double> zeros(parts[0].out.width());
  Row row{zeros, zeros};
  for (const State& part : parts) row.lse = std::max<double>(row.lse, part.lse.get(number));
  if (std::isinf(row.lse)) return row;
  double total = 0;
  for (const State& part : parts) total += std::exp(part.lse.get(number) - row.lse);
  row.lse += std::log(total);
  for (const State& part : parts) {
    if (part.lse.get(number) == -kInfinity) continue;
    const double weight = std::exp(part.lse.get(number) - row.lse);
    const std::vector<float> values = part.out.row(number);
    for (std::size_t i = 0; i < values.size(); ++i) {
      row.out[i] += weight * values[i];
      row.magnitude[i] += weight * std::abs(values[i]);
    }
  }
  return row;
}

/// Stricter than the accuracy rule: each element is a float32 sum, rounded once.
testing::AssertionResult matches(const State& merged, const std::vector<Row>& expected) {
  if (!merged.out.is_poison_outside() || !merged.lse.is_poison_outside()) {
    return testing::AssertionFailure() << "wrote outside a result";
  }
  for (std::int64_t number = 0; number < std::ssize(expected); ++number) {
    const Row& row = expected[number];
    if (!is_close_logarithm(merged.lse.get(number), row.lse)) {
      return testing::AssertionFailure() << "row " << number << " has lse "
                                         << merged.lse.get(number) << ", expected " << row.lse;
    }
    const std::vector<float> out = merged.out.row(number);
    for (std::size_t i = 0; i < out.size(); ++i) {
      const double allowed = ulp(merged.out.dtype(), row.out[i]) / 2 + 5e-6 * row.magnitude[i];
      if (std::abs(out[i] - row.out[i]) <= allowed) continue;
      return testing::AssertionFailure() << "row " << number << " has " << out[i] << " in column "
                                         << i << ", expected " << row.out[i];
    }
  }
  return testing::AssertionSuccess();
}

class MergeStates : public BackendTest {
 protected:
  static std::vector<AttentionState> views_of(std::vector<State>& parts) {
    std::vector<AttentionState> views;
    views.reserve(parts.size());
    for (State& part : parts) views.push_back(part.on(device()));
    return views;
  }

  /// `merged` may be one of the parts.
  static testing::AssertionResult merges(std::vector<State>& parts, State& merged) {
    std::vector<Row> expected(merged.lse.size());
    for (std::int64_t row = 0; row < std::ssize(expected); ++row)
      expected[row] = reference(parts, row);
    const std::vector<AttentionState> views = views_of(parts);
    const auto place = std::ranges::find(parts, &merged, [](State& part) { return &part; });
    merge_states(views, place == parts.end() ? merged.on(device()) : views[place - parts.begin()]);
    merged.fetch();
    return matches(merged, expected);
  }

  static testing::AssertionResult merges_random_parts(Random& random, const Dims& shape,
                                                      std::int64_t count) {
    const DType dtype = random.pick(
        {DType::kBFloat16, DType::kFloat16, on_gpu() ? DType::kBFloat16 : DType::kFloat32});
    // One unaligned view takes the whole call off the fast path.
    const bool aligned = !random.one_in(3);
    const bool packed = random.one_in(4);
    const auto draw_layout = [&](bool written) {
      const Layout layout = aligned ? aligned_layout(random) : input_layout(random);
      return packed || (written && layout == Layout::kBroadcast) ? Layout::kContiguous : layout;
    };
    const auto make_state = [&](bool written) {
      const Layout out_layout = draw_layout(written);
      const Layout lse_layout = draw_layout(written);
      return std::pair(State(dtype, shape, out_layout, lse_layout,
                             written ? Array::Role::kResult : Array::Role::kInput),
                       out_layout == Layout::kBroadcast || lse_layout == Layout::kBroadcast);
    };
    const std::int64_t in_place = random.one_in(2) ? random.between(0, count - 1) : -1;
    const float level = random.pick({0.0F, 0.0F, 500.0F, -500.0F});
    std::vector<State> parts;
    for (std::int64_t i = 0; i < count; ++i) {
      auto [part, rows_shared] = make_state(i == in_place);
      fill(part, random, level, rows_shared);
      parts.push_back(std::move(part));
    }
    State apart = make_state(true).first;
    return merges(parts, in_place < 0 ? apart : parts[in_place])
           << "\n"
           << count << " parts of " << to_string(dtype) << " " << to_string(shape);
  }

  static std::vector<State> constant_parts(DType dtype, const Dims& shape, std::int64_t count) {
    std::vector<State> parts;
    for (std::int64_t i = 0; i < count; ++i) {
      State& part = parts.emplace_back(dtype, shape);
      for (std::int64_t at = 0; at < part.out.size(); ++at) part.out.set(at, 1);
      for (std::int64_t at = 0; at < part.lse.size(); ++at) part.lse.set(at, 0);
    }
    return parts;
  }

  using Views = std::vector<AttentionState>;

  template <class ErrorType = InvalidArgument>
  static void expect_refused(std::string_view text,
                             const std::function<void(Views&, AttentionState&)>& spoil,
                             DType dtype = DType::kBFloat16) {
    std::vector<State> parts = constant_parts(dtype, {3, 8}, 2);
    State merged(dtype, {3, 8});
    Views views = views_of(parts);
    AttentionState result = merged.on(device());
    spoil(views, result);
    EXPECT_TRUE(refuses<ErrorType>([&] { merge_states(views, result); }, "merge_states: ", text));
    merged.fetch();
    EXPECT_TRUE(merged.out.is_all_poison() && merged.lse.is_all_poison());
  }
};

// Denominators 2 and 8 weigh 0 and 10 as 0.2 and 0.8.
TEST_P(MergeStates, UsesTheNaturalLogarithm) {
  std::vector<State> parts = constant_parts(DType::kBFloat16, {1}, 2);
  parts[0].out.set(0, 0);
  parts[0].lse.set(0, std::log(2.0F));
  parts[1].out.set(0, 10);
  parts[1].lse.set(0, std::log(8.0F));
  State merged(DType::kBFloat16, {1});
  EXPECT_TRUE(merges(parts, merged));
  EXPECT_EQ(merged.out.get(0), 8);
  EXPECT_NEAR(merged.lse.get(0), std::log(10.0), 1e-5);
}

TEST_P(MergeStates, RandomCalls) {
  for (int seed = 0; seed < seeds(80, 300) && !HasFailure(); ++seed) {
    Random random(seed);
    std::vector<std::int64_t> extents(random.pick({0, 1, 2, 2, 3, 3, 4, 7}));
    for (std::int64_t& extent : extents) extent = random.between(1, extents.size() > 3 ? 2 : 5);
    extents.push_back(
        random.pick<std::int64_t>({8, 64, 512, 8 * random.between(1, 80), random.between(1, 70)}));
    EXPECT_TRUE(merges_random_parts(random, Dims(extents), random.pick({1, 2, 2, 3, 5, 8, 9})))
        << ", seed " << seed;
  }
}

TEST_P(MergeStates, ManyPartsAreRoundedOnce) {
  Random random(1);
  for (const int count : {33, 100, on_gpu() ? merge::kMaxGpuParts : 1000}) {
    EXPECT_TRUE(merges_random_parts(random, {2, 4, 64}, count));
  }
}

TEST_P(MergeStates, ManyRows) {
  Random random(2);
  for (int i = 0; i < 4; ++i)
    EXPECT_TRUE(merges_random_parts(random, {2 * processors(), 17, 128}, 2));
}

TEST_P(MergeStates, EmptyShapesWork) {
  Random random(3);
  for (const Dims& shape : {Dims{0, 8}, Dims{3, 0, 8}, Dims{3, 5, 0}}) {
    EXPECT_TRUE(merges_random_parts(random, shape, 2));
  }
}

TEST_P(MergeStates, FarApartPartsKeepTheLarger) {
  std::vector<State> parts = constant_parts(DType::kFloat16, {2, 8}, 3);
  for (const int row : {0, 1}) {
    parts[2 * row].lse.set(row, 3e38F);
    parts[1].lse.set(row, -3e38F);
  }
  parts[1].out.set(0, 60000);
  EXPECT_TRUE(merges(parts, parts[1]));
}

TEST_P(MergeStates, BadCallsWriteNothing) {
  using Merged = AttentionState;
  expect_refused("0 parts", [](Views& parts, Merged&) { parts.clear(); });
  expect_refused("parts[0].out is int32",
                 [](Views& parts, Merged&) { parts[0].out.dtype = DType::kInt32; });
  expect_refused("parts[1].out is float16, expected bfloat16",
                 [](Views& parts, Merged&) { parts[1].out.dtype = DType::kFloat16; });
  expect_refused("parts[1].lse is float16, expected float32",
                 [](Views& parts, Merged&) { parts[1].lse.dtype = DType::kFloat16; });
  expect_refused("parts[1].lse is on cuda:7", [](Views& parts, Merged&) {
    parts[1].lse.device = {DeviceType::kCuda, 7};
  });
  expect_refused("at least one dimension",
                 [](Views& parts, Merged&) { parts[0].out.shape = parts[0].out.strides = {}; });
  expect_refused("parts[1].out has shape [3, 4], expected [3, 8]",
                 [](Views& parts, Merged&) { parts[1].out.shape[1] = 4; });
  expect_refused("parts[1].out has null data",
                 [](Views& parts, Merged&) { parts[1].out.data = nullptr; });
  expect_refused("merged.lse has shape [2], expected [3]",
                 [](Views&, Merged& merged) { merged.lse.shape[0] = 2; });
  expect_refused("merged.lse overlaps itself",
                 [](Views&, Merged& merged) { merged.lse.strides[0] = 0; });
  expect_refused("merged.lse overlaps merged.out",
                 [](Views&, Merged& merged) { merged.lse.data = merged.out.data; });
  expect_refused("merged.out overlaps parts[1].out", [](Views& parts, Merged& merged) {
    parts[1].out.data = slice(merged.out, 0, 1).data;
  });
}

SPARSETILE_TEST_ON(MergeStates, Backend::kCpu, Backend::kGpu);

using MergeStatesGpuErrors = MergeStates;

TEST_P(MergeStatesGpuErrors, Limits) {
  expect_refused<Unsupported>(
      "float32", [](Views&, AttentionState&) {}, DType::kFloat32);
  expect_refused<Unsupported>("193 parts, expected at most 192", [](Views& parts, AttentionState&) {
    parts.resize(merge::kMaxGpuParts + 1, parts[0]);
  });
}

SPARSETILE_TEST_ON(MergeStatesGpuErrors, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
