#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/half.h"
#include "core/overlap.h"
#include "core/tensor.h"
#include "support/accuracy.h"
#include "support/array.h"

namespace sparsetile::test {
namespace {

struct Format {
  int fraction_bits;
  int bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  /// By the format's definition. Infinity's bits give the power of two after the largest number.
  double value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (exponent << fraction_bits);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr int kSign = 0x8000;
constexpr Format kFormats[] = {{7, 127, bfloat16_to_float, float_to_bfloat16},
                               {10, 15, float16_to_float, float_to_float16}};

TEST(Half, EveryNumberConvertsAndEveryTieGoesToEven) {
  for (const Format& format : kFormats) {
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto value = static_cast<float>(format.value(bits));
      const auto tie = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
      ASSERT_EQ(format.widen(bits), value);
      ASSERT_EQ(format.widen(bits | kSign), -value);
      ASSERT_EQ(format.narrow(-value), bits | kSign);
      ASSERT_EQ(format.narrow(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(format.narrow(tie), bits + bits % 2);
      ASSERT_EQ(format.narrow(std::nextafter(tie, kInfinity)), bits + 1);
    }
  }
}

TEST(Half, InfinityAndNaNSurvive) {
  for (const Format& format : kFormats) {
    EXPECT_EQ(format.widen(format.infinity()), kInfinity);
    EXPECT_EQ(format.narrow(-kInfinity), format.infinity() | kSign);
    for (const std::uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(nan)))));
    }
  }
}

std::multiset<const char*> bytes_of(const Tensor& tensor) {
  std::multiset<const char*> bytes;
  const int size = size_of(tensor.dtype);
  for (std::int64_t i = 0; i < element_count(tensor.shape) * size; ++i) {
    bytes.insert(static_cast<const char*>(tensor.data) +
                 offset_of(tensor.shape, tensor.strides, i / size) * size + i % size);
  }
  return bytes;
}

bool has_repeats(const std::multiset<const char*>& bytes) {
  return std::adjacent_find(bytes.begin(), bytes.end()) != bytes.end();
}

TEST(Overlap, NeverClaimsOneThatIsNotThere) {
  std::vector<float> memory(400);
  Random random(1);
  const auto draw = [&] {
    return Tensor{&memory[random.between(190, 210)],
                  random.pick({DType::kFloat32, DType::kFloat16}),
                  {random.between(0, 3), random.between(1, 3), random.between(1, 4)},
                  {random.between(-20, 20), random.between(-9, 9), random.between(-2, 3)},
                  {}};
  };
  for (int i = 0; i < 3000; ++i) {
    const Tensor first = draw();
    const Tensor second = draw();
    const auto bytes = bytes_of(first);
    if (surely_overlaps_itself(first)) {
      ASSERT_TRUE(has_repeats(bytes)) << i;
    }
    if (surely_overlap(first, second)) {
      ASSERT_TRUE(std::ranges::any_of(bytes_of(second), [&](const char* byte) {
        return bytes.contains(byte);
      })) << i;
    }
  }
}

TEST(Overlap, SeesSlicesOfOneArray) {
  std::vector<float> memory(40);
  const auto columns = [&](int first, std::int64_t count) {
    return Tensor{&memory[first], DType::kFloat32, {4, count}, {10, 1}, {}};
  };
  EXPECT_TRUE(surely_overlap(columns(0, 6), columns(5, 5)));
  EXPECT_TRUE(surely_overlap(slice(columns(3, 2), 0, 2), columns(0, 6)));
  EXPECT_FALSE(surely_overlap(columns(0, 5), columns(5, 5)));
  EXPECT_TRUE(surely_overlaps_itself(columns(0, 11)));
  EXPECT_FALSE(surely_overlaps_itself(columns(0, 10)));
}

}  // namespace
}  // namespace sparsetile::test
