#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "probe.h"

namespace sparsetile::probe {
namespace {

using PtxThreads = OnDevice;
using PtxMath = OnDevice;

TEST_F(PtxThreads, ShufflesAndBallotsStayWithinAWarp) {
  constexpr int kBlocks = 3;
  const Words in = random_words(kBlocks * 64);
  Words expected;
  for (int thread = 0; thread < kBlocks * 64; ++thread) {
    const int first = thread / 32 * 32;
    u32 odd = 0;
    for (int lane = 0; lane < 32; ++lane) odd |= in[first + lane] % 2 << lane;
    expected.insert(expected.end(),
                    {kBlocks, in[first + in[thread] % 32], in[thread ^ 5], odd, in[thread ^ 31], 0,
                     std::accumulate(&in[first], &in[first] + 32, 0U)});
  }
  EXPECT_EQ(run(kernel("warps"), {kBlocks, 256}, in, kBlocks * 64 * 7), expected);
}

TEST_F(PtxThreads, NamedBarriersJoinWarpgroupsThatTookRegisters) {
  const Words in = random_words(256);
  for (const int voter : {-1, 0, 77, 255}) {
    Words expected;
    for (int thread = 0; thread < 256; ++thread) {
      const bool any = voter >= 0 && voter / 128 == thread / 128;
      expected.insert(expected.end(), {in[255 - thread], in[255 - (thread ^ 127)], any ? 1U : 0U});
    }
    EXPECT_EQ(run(kernel("barriers"), {1, 2048}, in, 256 * 3, with_args({voter})), expected);
  }
}

TEST_F(PtxThreads, AtomicsLoseNoUpdate) {
  Words in(3 * 64);
  in[5] = 0x1;
  in[40] = 0x30;
  in[190] = 0x80000010;
  Words expected(2 + in.size(), 1);
  expected[0] = in.size();
  expected[1] = 0x80000031;
  EXPECT_EQ(run(kernel("atomics"), {3, 4}, in, std::ssize(expected)), expected);
}

TEST_F(PtxThreads, TheLastBlockSeesWhatOthersStored) {
  constexpr int kBlocks = 40;
  const Words in = random_words(kBlocks * 32);
  Words expected{kBlocks * 32};
  expected.insert(expected.end(), in.begin(), in.end());
  expected.push_back(std::accumulate(in.begin(), in.end(), 0U));
  EXPECT_EQ(run(kernel("last_block"), {kBlocks}, in, std::ssize(expected)), expected);
}

TEST_F(PtxThreads, ASignalPublishesWhatCameBeforeIt) {
  const Words in = random_words(32);
  Words expected{9, 5, 32, 7, 1, 1};
  expected.insert(expected.end(), in.begin(), in.end());
  expected.insert(expected.end(), in.rbegin(), in.rend());
  EXPECT_EQ(run(kernel("signals"), {1}, in, std::ssize(expected)), expected);
}

TEST_F(PtxThreads, KernelsThatStartEarlyWaitForTheOneBefore) {
  constexpr int kBlocks = 3;
  constexpr int kLaunches = 5;
  constexpr int kSteps = 20'000;
  Words expected = random_words(kBlocks * 32);
  const gpu::DeviceScope scope(0);
  const gpu::Kernel& relay = gpu::load_kernel(kernel("relay"), 0);
  const gpu::Buffer buffers[] = {upload(expected), upload(Words(expected.size()))};
  Params params = with_args({kSteps});
  for (int i = 0; i < kLaunches; ++i) {
    params.in = static_cast<const u32*>(buffers[i % 2].data());
    params.out = static_cast<u32*>(buffers[1 - i % 2].data());
    gpu::launch(relay, {.blocks = kBlocks, .starts_early = i > 0}, &params, nullptr);
  }
  gpu::synchronize(0);
  for (int i = 0; i < kLaunches; ++i) std::ranges::reverse(expected);
  for (u32& word : expected) {
    for (int step = 0; step < kLaunches * kSteps; ++step) word = scramble(word);
  }
  EXPECT_EQ(download(buffers[kLaunches % 2]), expected);
}

/// A binary floating format, from its definition.
struct Format {
  int fraction_bits;
  int bias;

  double value(u32 bits) const {
    const int exponent = (bits & 0x7FFF) >> fraction_bits;
    const double fraction = std::ldexp(bits % (1 << fraction_bits), -fraction_bits);
    double magnitude =
        exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
    if (exponent > 2 * bias) magnitude = fraction == 0 ? INFINITY : NAN;
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

  double round(double x) const {
    if (x == 0 || !std::isfinite(x)) return x;
    const double spacing = std::ldexp(1, std::max(std::ilogb(x), 1 - bias) - fraction_bits);
    const double nearest = std::nearbyint(x / spacing) * spacing;
    return std::ilogb(nearest) > bias ? x * INFINITY : nearest;
  }
};

constexpr Format kBFloat16{7, 127};
constexpr Format kFloat16{10, 15};

bool close(double actual, double expected, double tolerance = 0) {
  if (std::isnan(expected)) return std::isnan(actual);
  return actual == expected ||
         (std::isfinite(expected) && std::abs(actual - expected) <= tolerance);
}

double flushed(double x) {
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0, x) : x;
}

// Ties, overflow and the subnormals of each format are among the values.
TEST_F(PtxMath, MatchesTheDefinitions) {
  const std::vector<float> values = {
      0,           1,         -1,           0.3F,         -2.7F,    1 + 0x1p-8F,
      1 + 0x3p-8F, 100.5F,    1 + 0x1p-11F, 1 + 0x3p-11F, 65504,    65519,
      65520,       -1e9F,     0x1p-24F,     0x1p-25F,     0x3p-25F, 1e-6F,
      1e-40F,      -125.5F,   -127,         -200,         127,      NAN,
      INFINITY,    -INFINITY, 3.14159F,     1 + 0x1p-23F, -0.001F,  12345.678F,
      0.999F,      7};
  Words in;
  for (int i = 0; i < 32; ++i) {
    const float b = values[(i + 11) % 32];
    // Only a fused operation keeps the product's rounding error.
    for (const float x : {values[i], b, -(values[i] * b)}) in.push_back(std::bit_cast<u32>(x));
  }
  const Words out = run(kernel("arithmetic"), {}, in, 32 * 12);
  for (int i = 0; i < 32; ++i) {
    const double a = std::bit_cast<float>(in[3 * i]);
    const double b = std::bit_cast<float>(in[3 * i + 1]);
    const double c = std::bit_cast<float>(in[3 * i + 2]);
    SCOPED_TRACE(testing::Message() << "a = " << a << ", b = " << b);
    const u32* words = &out[12 * i];
    const auto number = [&](int index) { return std::bit_cast<float>(words[index]); };
    EXPECT_EQ(words[0], static_cast<u32>(std::popcount(in[3 * i])));
    EXPECT_EQ(words[1], static_cast<u32>(std::countr_zero(in[3 * i] | 1U << 31)));
    EXPECT_TRUE(close(number(2), std::isnan(a) || b > a ? b : a));
    EXPECT_TRUE(close(number(3), static_cast<float>(a * b + c)));

    const double power = a >= 128 ? INFINITY : flushed(std::exp2(a));
    const double logarithm = std::log2(flushed(a));
    const double inverse = flushed(1 / flushed(a));
    EXPECT_TRUE(close(number(4), power, power * 0x3p-23)) << number(4);
    EXPECT_TRUE(close(number(5), logarithm, std::max(1.0, std::abs(logarithm)) * 0x1p-22))
        << number(5);
    EXPECT_TRUE(close(number(6), inverse, std::abs(inverse) * 0x1p-22)) << number(6);
    EXPECT_TRUE(close(number(11), std::tanh(a), std::abs(std::tanh(a)) * 0x1p-11)) << number(11);

    for (const auto& [index, format] : {std::pair{7, kBFloat16}, std::pair{8, kFloat16}}) {
      EXPECT_TRUE(close(format.value(words[index] & 0xFFFF), format.round(a))) << index;
      EXPECT_TRUE(close(format.value(words[index] >> 16), format.round(b))) << index;
      EXPECT_TRUE(close(number(index + 2), format.value(in[3 * i] & 0xFFFF))) << index;
    }
  }
}

Words run_words(const Words& in) {
  return run(kernel("words"), {std::ssize(in) / 512}, in, static_cast<int>(in.size()) * 4);
}

TEST_F(PtxMath, BytesSignsAndAddresses) {
  Words in = random_words(512);
  in[0] = in[1] = ~0U;
  const Words out = run_words(in);
  for (int i = 0; i < 256; ++i) {
    const u32 a = in[2 * i];
    SCOPED_TRACE(a);
    for (int byte = 0; byte < 4; ++byte) {
      const u32 value = a >> (8 * byte) & 0xFF;
      EXPECT_EQ(half_at(out, 16 * i + byte), value < 128 ? value : 0xFF00 + value);
    }
    EXPECT_EQ(u64{out[8 * i + 4]} << 32 | out[8 * i + 3], u64{a} * in[2 * i + 1]);
    EXPECT_TRUE(close(std::bit_cast<float>(out[8 * i + 5]), std::abs(std::bit_cast<float>(a))));
  }
}

TEST_F(PtxMath, ProductsOfBFloat16PairsKeepSubnormals) {
  Words in = random_words(2048);
  // Every subnormal, times a large number as when FP8 is widened, and times about a half.
  for (u32 fraction = 0; fraction < 128; ++fraction) {
    const u32 subnormals = fraction | (0x8000 | fraction) << 16;
    in.insert(in.end(), {subnormals, 0x7B80'7F7F, subnormals, 0x3F00'3F2B});
  }
  const Words out = run_words(in);
  for (int i = 0; i < std::ssize(in) / 2; ++i) {
    for (const int half : {0, 1}) {
      const double a = kBFloat16.value(half_at(in, 4 * i + half));
      const double b = kBFloat16.value(half_at(in, 4 * i + 2 + half));
      EXPECT_TRUE(close(kBFloat16.value(half_at(out, 16 * i + 4 + half)), kBFloat16.round(a * b)))
          << a << " * " << b;
    }
  }
}

TEST_F(PtxMath, BFloat16PairsCompareAsNumbers) {
  // Zeros and subnormals of both signs, neighbours, the extremes and NaN.
  constexpr u32 kValues[] = {0x0000, 0x8000, 0x0001, 0x8001, 0x0002, 0x807F, 0x0080, 0x3F80,
                             0x3F81, 0xBF80, 0xBF81, 0x7F7F, 0xFF7F, 0x7F80, 0xFF80, 0x7FC0};
  Words in;
  for (const u32 a : kValues) {
    for (const u32 b : kValues) in.insert(in.end(), {a | b << 16, b | a << 16});
  }
  const Words out = run_words(in);
  for (int i = 0; i < 256; ++i) {
    const double a = kBFloat16.value(kValues[i / 16]);
    const double b = kBFloat16.value(kValues[i % 16]);
    EXPECT_EQ(out[8 * i + 6], (a >= b ? 0xFFFFU : 0) | (b >= a ? 0xFFFF0000U : 0))
        << a << ", " << b;
  }
}

TEST_F(PtxMath, HintedStoresWriteOnlyWhatIsPresent) {
  const Words in = random_words(512);
  const Words out = run_words(in);
  for (int i = 0; i < 256; ++i) {
    EXPECT_EQ(out[8 * i + 7], (in[2 * i] & 0xFFFF) << in[2 * i + 1] % 2 * 16) << i;
  }
}

}  // namespace
}  // namespace sparsetile::probe
