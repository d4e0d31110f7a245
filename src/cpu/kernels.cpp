// The one file that Highway compiles for each instruction set, and the choice among them.

#include "cpu/kernels.h"

#include <atomic>
#include <vector>

#ifdef __x86_64__
// More targets would only slow the build.
#define HWY_DISABLED_TARGETS ~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_EMU128 | HWY_SCALAR)
#else
// Blocks of registers need vectors of a known size.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define HWY_COMPILE_ONLY_STATIC
#endif
#define HWY_TARGET_INCLUDE "cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/simd/attend-inl.h"
#include "cpu/simd/e4m3-inl.h"
#include "cpu/simd/index-inl.h"
#include "cpu/simd/rotate-inl.h"
#include "cpu/simd/rows-inl.h"
#include "cpu/simd/select-inl.h"
#include "cpu/simd/sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

double multiply_add_burst(int rounds) {
  constexpr int kChains = 12;  // covers the latency of two pipes, and fits in 16 registers
  volatile float opaque = 0.5F;
  const Floats factor = hn::Set(kFloats, opaque);
  Floats chains[kChains];
  SPARSETILE_UNROLL
  for (Floats& chain : chains) chain = hn::Set(kFloats, opaque);
  for (int round = 0; round < rounds; ++round) {
    SPARSETILE_UNROLL
    for (Floats& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  Floats total = hn::Zero(kFloats);
  SPARSETILE_UNROLL
  for (const Floats& chain : chains) total = hn::Add(total, chain);
  opaque = hn::GetLane(hn::SumOfLanes(kFloats, total));
  return 2.0 * kLanes * kChains * rounds;
}

constexpr Kernels kKernels{
    .name = {},
    .layout = {.span = kSpan, .panel_heads = kPanelHeads, .slab_columns = kSlabColumns},
    .pack_query = pack_query,
    .attend_float32 = attend<Float32Words>,
    .attend_bfloat16 = nullptr,
    .pair_values = nullptr,
    .widen = widen,
    .narrow = narrow,
    .dequantise = dequantise,
    .add_scaled = add_scaled,
    .sum_rows = sum_rows,
    .rotate = rotate,
    .widen_e4m3 = widen_e4m3,
    .e4m3_to_bfloat16 = nullptr,
    .index_heads = kIndexHeads,
    .index_float32 = index_scores<Float32Words>,
    .index_bfloat16 = nullptr,
    .keep_above = keep_above,
    .count_at_least = count_at_least,
    .multiply_add_burst = multiply_add_burst,
};

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsetile::cpu {
namespace {

// Asks the compiler's run-time library rather than Highway's, which knows nothing of
// AVX512-BF16 in version 1.0.3. So only Highway's headers are needed.
std::vector<Kernels> detect_kernels() {
  std::vector<Kernels> found;
  const auto add = [&](std::string_view name, Kernels kernels) {
    kernels.name = name;
    found.push_back(kernels);
  };
#if HWY_ARCH_X86
  __builtin_cpu_init();
  [[maybe_unused]] const bool sse4 = __builtin_cpu_supports("sse4.2") &&
                                     __builtin_cpu_supports("pclmul") &&
                                     __builtin_cpu_supports("aes");
  // Every processor with these has F16C too, which older compilers cannot ask about.
  [[maybe_unused]] const bool avx2 = sse4 && __builtin_cpu_supports("avx2") &&
                                     __builtin_cpu_supports("fma") &&
                                     __builtin_cpu_supports("bmi2");
#endif
#if HWY_TARGETS & HWY_AVX3
  if (avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    // AMD's cores issue the dot product as often as a float32 multiply-add, Intel's do not.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
      Kernels kernels = N_AVX3::kKernels;
      kernels.attend_bfloat16 = N_AVX3::attend<N_AVX3::BFloat16Words>;
      kernels.pair_values = N_AVX3::pair_values;
      kernels.index_bfloat16 = N_AVX3::index_scores<N_AVX3::BFloat16Words>;
      kernels.e4m3_to_bfloat16 = N_AVX3::e4m3_to_bfloat16;
      add("AVX-512 BF16", kernels);
    }
    add("AVX-512", N_AVX3::kKernels);
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (avx2) add("AVX2", N_AVX2::kKernels);
#endif
#if HWY_TARGETS & HWY_SSE4
  if (sse4) add("SSE4", N_SSE4::kKernels);
#endif
  if (!HWY_ARCH_X86 || HWY_STATIC_TARGET > HWY_SSE4) {
    add(HWY_ARCH_ARM_A64 ? "NEON" : "portable", HWY_STATIC_DISPATCH(kKernels));
  }
  return found;
}

std::atomic<const Kernels*> chosen_kernels{nullptr};

}  // namespace

std::span<const Kernels> supported_kernels() {
  static const std::vector<Kernels> kFound = detect_kernels();
  return kFound;
}

const Kernels& current_kernels() {
  const Kernels* chosen = chosen_kernels;
  return chosen != nullptr ? *chosen : supported_kernels().front();
}

void use_kernels(const Kernels& kernels) { chosen_kernels = &kernels; }

}  // namespace sparsetile::cpu
#endif
