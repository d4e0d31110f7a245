#pragma once

// Warpgroup matrix multiplication: d[64, N] = a[64, 16] * b[16, N] (+ d), in float32.
// An operand in shared memory is named by the hardware's 64-bit matrix descriptor.

#include "device/ptx/matrix.cuh"

namespace sparsetile::ptx {

/// Comes before the first wgmma, and between other uses of its registers and a wgmma.
template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_fence() {
  static_assert(kAvailable);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
template <bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_commit() {
  static_assert(kAvailable);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` of this warp's committed groups are unfinished.
template <int kPending, bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma_wait() {
  static_assert(kAvailable);
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of the registers across this point.
template <int kCount>
ST_DEVICE void pin(float (&registers)[kCount]) {
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
ST_DEVICE void pin(u32 (&registers)[kCount]) {
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// The instruction names every accumulator register, so each width has its own text.
// clang-format off
#define ST_NAMES4 "%0,%1,%2,%3"
#define ST_NAMES8 ST_NAMES4 ",%4,%5,%6,%7"
#define ST_NAMES12 ST_NAMES8 ",%8,%9,%10,%11"
#define ST_NAMES16 ST_NAMES12 ",%12,%13,%14,%15"
#define ST_NAMES32 ST_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ST_NAMES48 ST_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define ST_NAMES64 ST_NAMES48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ST_NAMES80 ST_NAMES64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define ST_NAMES96 ST_NAMES80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define ST_NAMES112 ST_NAMES96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define ST_NAMES128 ST_NAMES112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define ST_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define ST_D8(i) ST_D4(i), ST_D4((i) + 4)
#define ST_D12(i) ST_D8(i), ST_D4((i) + 8)
#define ST_D16(i) ST_D8(i), ST_D8((i) + 8)
#define ST_D32(i) ST_D16(i), ST_D16((i) + 16)
#define ST_D64(i) ST_D32(i), ST_D32((i) + 32)
#define ST_D96(i) ST_D64(i), ST_D32((i) + 64)
#define ST_D128(i) ST_D64(i), ST_D64((i) + 64)

#define ST_WGMMA_OF(type, n, count, flag, operands, ...)                                     \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" \
               #n "k16.f32." type "." type " {" ST_NAMES##count "}, " operands "; }"         \
               : ST_D##count(0) : "r"(static_cast<u32>(accumulate)), __VA_ARGS__)
#define ST_WGMMA(n, count, ...)                                                              \
  if constexpr (kCount == (count) && kType == device::Half::kBFloat16)                       \
    ST_WGMMA_OF("bf16", n, count, __VA_ARGS__);                                              \
  if constexpr (kCount == (count) && kType == device::Half::kFloat16)                        \
    ST_WGMMA_OF("f16", n, count, __VA_ARGS__)

/// N is 2 * kCount: 8, 16, 24, 32, 64, 128 or 192.
template <device::Half kType, Major kMajorA, Major kMajorB, int kCount,
          bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kAvailable);
  static_assert((kCount <= 16 && kCount % 4 == 0) || (kCount <= 96 && kCount % 32 == 0));
#define ST_INPUTS "l"(a), "l"(b), "n"(static_cast<int>(kMajorA)), "n"(static_cast<int>(kMajorB))
  ST_WGMMA(8, 4, "%4", "%5, %6, p, 1, 1, %7, %8", ST_INPUTS);
  ST_WGMMA(16, 8, "%8", "%9, %10, p, 1, 1, %11, %12", ST_INPUTS);
  ST_WGMMA(24, 12, "%12", "%13, %14, p, 1, 1, %15, %16", ST_INPUTS);
  ST_WGMMA(32, 16, "%16", "%17, %18, p, 1, 1, %19, %20", ST_INPUTS);
  ST_WGMMA(64, 32, "%32", "%33, %34, p, 1, 1, %35, %36", ST_INPUTS);
  ST_WGMMA(128, 64, "%64", "%65, %66, p, 1, 1, %67, %68", ST_INPUTS);
  ST_WGMMA(192, 96, "%96", "%97, %98, p, 1, 1, %99, %100", ST_INPUTS);
#undef ST_INPUTS
}

/// As above, with `a` in registers, laid out as load_matrices gives a warp's 16 x 16 rows.
/// N is 64, 128, 192 or 256.
template <device::Half kType, Major kMajorB, int kCount, bool kAvailable = device::kIsHopper>
ST_DEVICE void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(kAvailable);
  static_assert(kCount <= 128 && kCount % 32 == 0);
#define ST_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(static_cast<int>(kMajorB))
  ST_WGMMA(64, 32, "%32", "{%33,%34,%35,%36}, %37, p, 1, 1, %38", ST_INPUTS);
  ST_WGMMA(128, 64, "%64", "{%65,%66,%67,%68}, %69, p, 1, 1, %70", ST_INPUTS);
  ST_WGMMA(192, 96, "%96", "{%97,%98,%99,%100}, %101, p, 1, 1, %102", ST_INPUTS);
  ST_WGMMA(256, 128, "%128", "{%129,%130,%131,%132}, %133, p, 1, 1, %134", ST_INPUTS);
#undef ST_INPUTS
}
// clang-format on

}  // namespace sparsetile::ptx
