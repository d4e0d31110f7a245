#include "core/fp8.h"

#include <bit>
#include <cmath>
#include <limits>

#include "core/half.h"
#include "probe.h"

namespace sparsetile::probe {
namespace {

using PtxFp8 = OnDevice;

constexpr int kThreads = 256;

TEST_F(PtxFp8, WideningIsExact) {
  Words in;
  for (u32 code = 0; code < kThreads; ++code) in.insert(in.end(), {code | (255 - code) << 8, 0});
  const Words out = run(kernel("e4m3_conversions"), {}, in, 2 * kThreads);
  for (int code = 0; code < kThreads; ++code) {
    const float value = e4m3_to_float(code);
    const u16 expected = std::isnan(value) ? 0x7FFF : float_to_float16(value);
    EXPECT_EQ(half_at(out, 4 * code), expected) << code;
    EXPECT_EQ(half_at(out, 4 * (255 - code) + 1), expected) << code;
  }
}

TEST_F(PtxFp8, PackingRoundsToEvenAndSaturates) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> values{464, 465, 1e30F, kInfinity, std::nanf(""), 1e-40F, 448, 0x1p-11F};
  for (int code = 0; code < 126; ++code) {
    const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
    values.insert(values.end(), {e4m3_to_float(code), std::nextafter(middle, 0.0F), middle,
                                 std::nextafter(middle, kInfinity)});
  }
  Words in;
  for (const float value : values) {
    in.insert(in.end(), {std::bit_cast<u32>(value), std::bit_cast<u32>(-value)});
  }
  const Words out = run(kernel("e4m3_conversions"), {std::ssize(values) / kThreads}, in,
                        static_cast<int>(in.size()));
  for (std::size_t i = 0; i < values.size(); ++i) {
    EXPECT_EQ(out[2 * i + 1], float_to_e4m3(values[i]) | float_to_e4m3(-values[i]) << 8)
        << values[i];
  }
}

}  // namespace
}  // namespace sparsetile::probe
