// The vector types and register tiles of one instruction set.
//
// A vector of queries or scores is kVectorHeads heads of kSpan lanes. The lanes of a head hold
// consecutive words of its query, or its scores for consecutive keys. So keys are multiplied where
// they lie, by a 128-bit broadcast, and four heads already fill the widest vector.

#if defined(SPARSETILE_CPU_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_VECTOR_INL_H
#undef SPARSETILE_CPU_SIMD_VECTOR_INL_H
#else
#define SPARSETILE_CPU_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "cpu/kernels.h"

// An array of vectors stays in registers only if every loop over it is unrolled.
#define SPARSETILE_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::uint32_t> kWords;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Words = hn::Vec<hn::ScalableTag<std::uint32_t>>;

constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kSpan = kLanes < 4 ? 1 : 4;
constexpr int kVectorHeads = kLanes / kSpan;

constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;

// Scores are computed for kSpan keys by a panel of heads.
constexpr int kPanelVectors = kHas32Registers ? 4 : 3;
constexpr int kPanelHeads = kPanelVectors * kVectorHeads;

// Values are summed for a strip of heads by a slab of columns.
constexpr int kStripHeads = kHas32Registers ? 4 : 6;
constexpr int kSlabVectors = kHas32Registers ? 4 : 2;
constexpr int kSlabColumns = kSlabVectors * kLanes;

/// A tile's scores are laid out as [heads / kVectorHeads][kTileKeys / kSpan][kLanes]. This is where
/// those of `head` start.
constexpr int score_offset(int head) {
  return head / kVectorHeads * (kTileKeys * kVectorHeads) + head % kVectorHeads * kSpan;
}

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE Floats sum_spans(const Floats (&vectors)[kSpan]) { return vectors[0]; }
HWY_INLINE Floats max_of_span(Floats vector) { return vector; }

#else

/// Lane `i` of each head is the sum of that head's lanes in `vectors[i]`.
HWY_INLINE Floats sum_spans(const Floats (&vectors)[kSpan]) {
  const Floats even = hn::Add(hn::InterleaveLower(kFloats, vectors[0], vectors[2]),
                              hn::InterleaveUpper(kFloats, vectors[0], vectors[2]));
  const Floats odd = hn::Add(hn::InterleaveLower(kFloats, vectors[1], vectors[3]),
                             hn::InterleaveUpper(kFloats, vectors[1], vectors[3]));
  return hn::Add(hn::InterleaveLower(kFloats, even, odd), hn::InterleaveUpper(kFloats, even, odd));
}

/// Every lane of a head is the largest of them.
HWY_INLINE Floats max_of_span(Floats vector) {
  const Floats pairs = hn::Max(vector, hn::Shuffle2301(vector));
  return hn::Max(pairs, hn::Shuffle1032(pairs));
}

#endif

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
