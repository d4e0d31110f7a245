#pragma once

// Seeded cases of the indexer and of top_k.

#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "indexer/call.h"
#include "support/accuracy.h"
#include "support/kernel_variants.h"

namespace sparsetile::test {

/// A small case that runs one of kIndexerVariants.
inline IndexCase random_index_case(std::uint64_t seed, bool may_be_float32) {
  Random random(seed);
  const indexer::Variant& variant = kIndexerVariants[seed % kIndexerVariants.size()];
  const std::int64_t widest = variant.slabs * 128 / size_of(variant.dtype);
  IndexCase spec{
      .dtype = may_be_float32 && random.one_in(4) ? DType::kFloat32 : variant.dtype,
      .form = random.pick({KeyForm::kFlat, KeyForm::kPaged, KeyForm::kRagged}),
      .queries = random.between(1, 9),
      .heads = random.between(variant.heads == 32 ? 1 : variant.heads / 2 + 1, variant.heads),
      .head_dim = random.pick({widest, widest - 16, random.between(widest / 2 + 1, widest)}),
      .columns = random.between(1, 400),
      .page_size = random.pick({1, 2, 3, 4, 8, 16, 20, 48, 64, 100, 256}),
      .top_k = random.pick({1, 7, 100, 2049}),
      .windows = random.pick(
          {WindowKind::kNone, WindowKind::kCausal, WindowKind::kRandom, WindowKind::kWild}),
      .any_layout = !random.one_in(3),
      .seed = seed};
  if (spec.form == KeyForm::kFlat) {
    spec.queries = random.between(1, 20);
    return spec;
  }
  spec.sequences = random.between(1, 3);
  spec.columns = round_up(spec.columns, spec.page_size);
  if (spec.dtype == DType::kFloat8E4M3) spec.head_dim = 128;
  return spec;
}

inline float random_score(Random& random, int kind) {
  using Float = std::numeric_limits<float>;
  if (kind == 0) return random.normal();
  if (kind == 1) return std::round(random.normal() * 3);
  if (kind == 2) return random.one_in(50) ? random.normal() : -kInfinity;
  if (kind == 3) return -std::exp(random.normal() * 20);
  return random.pick({kNaN, -kNaN, kInfinity, -kInfinity, 0.0F, -0.0F, Float::lowest(),
                      Float::max(), Float::denorm_min(), -Float::denorm_min(), random.normal()});
}

/// A call of top_k. `starts` and `ends` may be empty.
struct TopKCall {
  explicit TopKCall(std::uint64_t seed) {
    Random random(seed);
    std::vector<std::int64_t> shape(random.between(0, 3));
    for (std::int64_t& extent : shape) extent = random.between(1, 2);
    const Dims rows(shape);
    const std::int64_t columns = random.between(0, random.pick({40, 3000, 20000}));
    shape.push_back(columns);
    scores =
        Array(random.pick({DType::kFloat32, DType::kFloat32, DType::kBFloat16, DType::kFloat16}),
              Dims(shape), random.one_in(2) ? Layout::kContiguous : input_layout(random));
    const auto kind = static_cast<int>(seed % 5);
    for (std::int64_t i = 0; i < scores.size(); ++i) scores.set(i, random_score(random, kind));

    if (rows.rank() > 0 && random.one_in(2)) {
      starts = Array(DType::kInt64, rows, input_layout(random));
      ends = Array(DType::kInt32, rows, input_layout(random));
      for (std::int64_t row = 0; row < starts.size(); ++row) {
        starts.set_integer(row, random.between(-columns / 4 - 1, columns / 2));
        ends.set_integer(row, random.between(columns / 3, columns + columns / 4 + 1));
      }
    }
    shape.back() = random.pick<std::int64_t>({1, 100, 2049, random.between(1, columns + 1)});
    picks = unwritten_picks(Dims(shape), result_layout(random));
  }

  void run(Device device) {
    TopKOptions options;
    if (starts.shape().rank() > 0) options = {starts.on(device), ends.on(device)};
    run_top_k(scores.on(device), options, picks);
  }

  Array scores, starts, ends, picks;
};

}  // namespace sparsetile::test
