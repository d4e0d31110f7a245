#pragma once

// Seeded pools, slots and rows.

#include <algorithm>
#include <limits>
#include <numeric>

#include "support/array.h"
#include "support/page_pool.h"

namespace sparsetile::test {

inline constexpr std::initializer_list<PageFormat> kFormats{
    PageFormat::kPlain, PageFormat::kFp8V32, PageFormat::kFp8V4, PageFormat::kFp8Index};

inline std::int64_t fp8_width(PageFormat format) {
  return format == PageFormat::kFp8V32 ? 576 : format == PageFormat::kFp8V4 ? 512 : 128;
}

inline PoolShape random_pool_shape(PageFormat format, Random& random, bool may_be_float32) {
  PoolShape shape{
      .format = format,
      .width = fp8_width(format),
      .page_size = random.pick({1, 3, 16, 64, 256}),
      .placement = random.pick({Placement::kPacked, Placement::kPadded, Placement::kMisaligned}),
      .rank = static_cast<int>(random.between(2, 4))};
  if (format != PageFormat::kPlain) return shape;
  shape.dtype = random.pick(
      {DType::kBFloat16, DType::kFloat16, may_be_float32 ? DType::kFloat32 : DType::kFloat16});
  shape.width = random.pick({1, 40, 100, 576});
  return shape;
}

/// Distinct slots, and some out of range.
inline Array random_slots(const PagePool& pool, Random& random, std::int64_t most) {
  const Dims shape = random.pick<Dims>({{}, {7}, {most}, {3, 5}, {2, 1, 3, 2, 2}, {4, 0}});
  Array slots(random.pick({DType::kInt32, DType::kInt64}), shape, result_layout(random));
  std::vector<std::int64_t> order(pool.slots());
  std::iota(order.begin(), order.end(), 0);
  random.shuffle(order);
  for (std::int64_t i = 0; i < slots.size(); ++i) {
    const auto absent = random.pick<std::int64_t>(
        {-1, -2, pool.slots(), std::int64_t{1} << 32, std::numeric_limits<std::int64_t>::min()});
    slots.set_integer(i, i >= pool.slots() || random.one_in(5) ? absent : order[i]);
  }
  return slots;
}

/// Runs of 64 numbers of very different sizes, some of them zeros.
inline void fill_rows(Array& rows, Random& random) {
  float size = 1;
  for (std::int64_t i = 0; i < rows.size(); ++i) {
    if (i % 64 == 0) size = random.pick({1.0F, 1.0F, 0.0F, 1e-6F, 0.02F, 9000.0F});
    rows.set(i, size * random.normal());
  }
}

}  // namespace sparsetile::test
