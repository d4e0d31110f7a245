#include "gpu/tensor_map.h"

#include <gtest/gtest.h>

namespace sparsetile::gpu {
namespace {

bool fits(const Dims& shape, const Dims& strides, int offset_bytes = 0) {
  alignas(16) static char memory[32];
  return fits_tensor_map({memory + offset_bytes, DType::kBFloat16, shape, strides, {}});
}

TEST(FitsTensorMap, TakesAlignedRowsInAnyOrder) {
  EXPECT_TRUE(fits({4, 16, 576}, {9216, 576, 1}));
  EXPECT_TRUE(fits({4, 16, 576}, {576, 2304, 1}));
  EXPECT_TRUE(fits({4, 100}, {104, 1}, 16));
}

TEST(FitsTensorMap, IgnoresTheStrideOfAUnitDimension) {
  EXPECT_TRUE(fits({1, 1, 4, 1, 1}, {0, -8, 8, 3, 7}));
}

TEST(FitsTensorMap, RefusesWhatTheEngineCannotAddress) {
  EXPECT_FALSE(fits({4, 64}, {64, 1}, 8));
  EXPECT_FALSE(fits({4, 100}, {100, 1}));
  EXPECT_FALSE(fits({4, 64}, {128, 2}));
  EXPECT_FALSE(fits({4, 64}, {0, 1}));
  EXPECT_FALSE(fits({4, 64}, {-64, 1}));
  EXPECT_FALSE(fits({0, 64}, {64, 1}));
  EXPECT_FALSE(fits({}, {}));
  EXPECT_FALSE(fits({1, 1, 1, 1, 1, 8}, {8, 8, 8, 8, 8, 1}));
  EXPECT_FALSE(fits({4, 64}, {std::int64_t{1} << 39, 1}));
  EXPECT_FALSE(fits({(std::int64_t{1} << 31) + 1, 8}, {8, 1}));
}

}  // namespace
}  // namespace sparsetile::gpu
