#include "cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "core/fp8.h"
#include "core/half.h"
#include "cpu/each_target.h"
#include "cpu/threads.h"
#include "cpu/words.h"
#include "mla/call.h"
#include "support/accuracy.h"

namespace sparsetile::test {
namespace {

constexpr DType kTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

std::vector<unsigned char> result_bits(const Case& spec) {
  Call call(spec);
  call.run(Device{});
  std::vector<unsigned char> bits = call.out.bytes();
  std::ranges::copy(call.lse.bytes(), std::back_inserter(bits));
  return bits;
}

TEST_P(CpuKernels, RandomCallsMatchTheReference) {
  for (std::uint64_t seed = 0; seed < 90; ++seed) {
    Random random(seed);
    const int head_dim = random.pick<int>({576, 128, static_cast<int>(random.between(1, 200))});
    const int value_dim =
        random.pick<int>({std::min(head_dim, 512), static_cast<int>(random.between(1, head_dim))});
    const mla::Variant variant{kTypes[seed % 3], head_dim, value_dim,
                               random.pick({8, 8, 16, 24, 64}), !random.one_in(4)};
    EXPECT_TRUE(is_right(random_case(variant, seed), Device{}));
  }
}

TEST_P(CpuKernels, EveryRemainderOfHeadsAndKeysMatchesTheReference) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (std::int64_t extra = 0; extra < 18; ++extra) {
      cpu::set_threads(1);
      EXPECT_TRUE(is_right({.dtype = dtype,
                            .queries = 1,
                            .group_heads = 1 + extra,
                            .head_dim = 80,
                            .value_dim = 64,
                            .picks = cpu::kTileKeys + extra},
                           Device{}));
    }
  }
}

TEST_P(CpuKernels, ScoresOfAWideRangeMatchTheReference) {
  for (const DType dtype : kTypes) {
    for (const Scores scores : {Scores::kRising, Scores::kJumping}) {
      EXPECT_TRUE(
          is_right({.dtype = dtype, .picks = 200, .pattern = Picks::kAscending, .scores = scores},
                   Device{}));
    }
  }
}

TEST_P(CpuKernels, BitsDoNotDependOnThreadsOrStrides) {
  for (const DType dtype : kTypes) {
    Case spec{.dtype = dtype, .queries = 1, .group_heads = 75, .keys = 700, .picks = 600};
    cpu::set_threads(1);
    const std::vector<unsigned char> expected = result_bits(spec);
    for (const int threads : {3, 7, 32}) {
      cpu::set_threads(threads);
      EXPECT_TRUE(result_bits(spec) == expected) << threads << " threads";
    }
    spec.q_layout = spec.kv_layout = spec.out_layout = Layout::kSpacedColumns;
    EXPECT_TRUE(result_bits(spec) == expected) << "strided";
  }
}

TEST_P(CpuKernels, CallsFromSeveralThreadsAgree) {
  const Case spec{.queries = 8};
  cpu::set_threads(2);
  const std::vector<unsigned char> expected = result_bits(spec);
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] { EXPECT_TRUE(result_bits(spec) == expected); });
  }
  for (std::thread& caller : callers) caller.join();
}

bool same_number(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

TEST_P(CpuKernels, EverySixteenBitNumberWidensExactly) {
  std::vector<std::uint16_t> bits(65536 + 3);
  std::iota(bits.begin(), bits.end(), std::uint16_t{0});
  std::vector<float> wide(bits.size());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    cpu::current_kernels().widen(dtype, bits.data(), std::ssize(bits), wide.data());
    for (std::int64_t i = 0; i < std::ssize(bits); ++i) {
      ASSERT_TRUE(same_number(wide[i], load_float(bits.data(), dtype, i))) << bits[i];
    }
  }
}

TEST_P(CpuKernels, EveryE4m3NumberDequantisesAsTheScalarConversionsDo) {
  std::vector<std::uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), std::uint8_t{0});
  std::vector<std::uint16_t> bits(codes.size());
  for (const float scale : {1.0F, 0x1p-13F, -4.0F, 0.37F, 0.0F, 0x1p-117F, 0x1p-118F, 0x1p-127F,
                            0x1p119F, 0x1p120F, kInfinity, std::bit_cast<float>(0xFFFFFFFFU)}) {
    cpu::current_kernels().dequantise(codes.data(), scale, 256, bits.data());
    for (const std::uint8_t code : codes) {
      ASSERT_TRUE(same_number(bfloat16_to_float(bits[code]),
                              rounded_to(DType::kBFloat16, e4m3_to_float(code) * scale)))
          << +code << " times " << scale;
    }
  }
}

TEST_P(CpuKernels, EveryE4m3NumberBecomesAnOperandExactly) {
  std::vector<std::uint8_t> codes(256 + 7);
  std::iota(codes.begin(), codes.end(), std::uint8_t{0});
  const cpu::WordFormat format(cpu::current_kernels(), DType::kFloat8E4M3);
  std::vector<float> words(codes.size());
  format.load({DType::kFloat8E4M3, std::ssize(codes), 1}, codes.data(), words.data());
  std::vector<std::uint16_t> halves(2 * words.size());
  std::memcpy(halves.data(), words.data(), words.size() * sizeof(float));
  for (std::size_t i = 0; i < codes.size(); ++i) {
    const float number = format.pairs() ? bfloat16_to_float(halves[i]) : words[i];
    ASSERT_TRUE(same_number(number, e4m3_to_float(codes[i]))) << +codes[i];
  }
}

TEST_P(CpuKernels, NarrowingRoundsAsTheScalarConversionDoes) {
  // Every tie of both types, and the numbers on each side of it.
  std::vector<float> wide;
  for (std::uint32_t high = 0; high < 1U << 20; ++high) {
    for (const int low : {-1, 0, 1}) wide.push_back(std::bit_cast<float>((high << 12) + low));
  }
  std::vector<std::uint16_t> bits(wide.size());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    cpu::current_kernels().narrow(wide.data(), 1, std::ssize(wide), dtype, bits.data());
    for (std::int64_t i = 0; i < std::ssize(wide); ++i) {
      const float expected = rounded_to(dtype, wide[i]);
      ASSERT_TRUE(same_number(load_float(bits.data(), dtype, i), expected)) << wide[i];
    }
  }
}

TEST_P(CpuKernels, ScaledRowsAreAddedUpToTheirEnd) {
  std::vector<float> row(38);
  std::iota(row.begin(), row.end(), 1.0F);
  std::vector<float> sum(row.size(), 100);
  cpu::current_kernels().add_scaled(row.data(), 0.5F, 37, sum.data());
  for (int i = 0; i < 37; ++i) EXPECT_EQ(sum[i], 100 + row[i] / 2);
  EXPECT_EQ(sum[37], 100);
}

std::string identifier(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::erase_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return name;
}

#if defined(__x86_64__)
const auto kNames = testing::Values("AVX-512 BF16", "AVX-512", "AVX2", "SSE4", "portable");
#else
const auto kNames = testing::Values("NEON", "portable");
#endif
INSTANTIATE_TEST_SUITE_P(, CpuKernels, kNames, identifier);

}  // namespace
}  // namespace sparsetile::test
