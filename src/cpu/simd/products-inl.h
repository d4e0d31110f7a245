// The two register-blocked products of attention. `Operands` says what a 32-bit word holds, and
// how two vectors of words are multiplied.

#if defined(SPARSETILE_CPU_SIMD_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_PRODUCTS_INL_H
#undef SPARSETILE_CPU_SIMD_PRODUCTS_INL_H
#else
#define SPARSETILE_CPU_SIMD_PRODUCTS_INL_H
#endif

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/prefetcher.h"
#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

/// Adds to `scores` the products of kSpan keys with the first kVectors vectors of a panel, over the
/// words from `first` to `last`.
template <class Operands, int kVectors>
HWY_INLINE void score_block(const float* panel, const void* const* keys, std::int64_t first,
                            std::int64_t last, float* scores, Prefetcher& prefetcher) {
  Floats sums[kVectors][kSpan];
  const float* rows[kSpan];
  SPARSETILE_UNROLL
  for (int key = 0; key < kSpan; ++key) {
    rows[key] = static_cast<const float*>(keys[key]);
    SPARSETILE_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v][key] = hn::Zero(kFloats);
  }
  panel += first * kPanelHeads;
  for (std::int64_t word = first; word < last; word += 2 * kSpan) {
    prefetcher.step();
    SPARSETILE_UNROLL
    for (int half = 0; half < 2; ++half, panel += kPanelHeads * kSpan) {
      Floats queries[kVectors];
      SPARSETILE_UNROLL
      for (int v = 0; v < kVectors; ++v) queries[v] = hn::Load(kFloats, panel + v * kLanes);
      SPARSETILE_UNROLL
      for (int key = 0; key < kSpan; ++key) {
        const Floats words = hn::LoadDup128(kFloats, rows[key] + word + half * kSpan);
        SPARSETILE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[v][key] = Operands::multiply_add(queries[v], words, sums[v][key]);
        }
      }
    }
  }
  SPARSETILE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    float* to = scores + score_offset(v * kVectorHeads);
    const Floats before = first == 0 ? hn::Zero(kFloats) : hn::Load(kFloats, to);
    hn::Store(hn::Add(before, sum_spans(sums[v])), kFloats, to);
  }
}

/// Scores a tile's first `keys` keys against the panel that starts at `head`.
template <class Operands, int kVectors = kPanelVectors>
HWY_NOINLINE void score_panel(const Tile& tile, int head, int keys, float* scores,
                              Prefetcher& shared) {
  if constexpr (kVectors > 1) {
    if (tile.heads - head <= (kVectors - 1) * kVectorHeads) {
      return score_panel<Operands, kVectors - 1>(tile, head, keys, scores, shared);
    }
  }
  Prefetcher prefetcher = shared;  // A copy can live in registers.
  // This much of a panel stays in the first-level cache while the keys stream past.
  constexpr std::int64_t kChunkWords = 18 * 1024 / sizeof(float) / kPanelHeads;
  static_assert(kChunkWords % (2 * kSpan) == 0);
  const float* panel = tile.queries + head * tile.words;
  scores += score_offset(head);
  for (std::int64_t first = 0; first < tile.words; first += kChunkWords) {
    const std::int64_t last = std::min(first + kChunkWords, tile.words);
    for (int key = 0; key < keys; key += kSpan) {
      score_block<Operands, kVectors>(panel, tile.keys + key, first, last,
                                      scores + key * kVectorHeads, prefetcher);
    }
  }
  shared = prefetcher;
}

/// About how often the products of a tile step their prefetcher.
HWY_INLINE std::int64_t prefetch_steps(const Tile& tile, int keys, int slab_rows) {
  return ceil_div(tile.heads, kPanelHeads) * (keys / kSpan) * (tile.words / (2 * kSpan)) +
         ceil_div(tile.heads, kStripHeads) * (tile.columns / kSlabColumns) * (slab_rows / 2);
}

/// kSlabColumns words of each of `count` rows.
struct Slab {
  const void* const* rows;
  std::int64_t first_word;
  int count;
};

/// `out = decay * out + weights x slab`, for `heads` heads or a whole strip if there are more.
/// `weights` are laid out as scores, and `decay` as `Tile::max`.
template <class Operands, int kHeads = kStripHeads>
HWY_NOINLINE void sum_strip(const Slab& slab, int heads, const float* weights, const float* decay,
                            float* out, std::int64_t out_stride, Prefetcher& shared) {
  if constexpr (kHeads > 1) {
    if (heads < kHeads) {
      return sum_strip<Operands, kHeads - 1>(slab, heads, weights, decay, out, out_stride, shared);
    }
  }
  Prefetcher prefetcher = shared;
  // Starting from zero, not from `out`, keeps the rounding error of long lists small.
  Floats sums[kHeads][kSlabVectors];
  SPARSETILE_UNROLL
  for (int head = 0; head < kHeads; ++head) {
    SPARSETILE_UNROLL
    for (Floats& sum : sums[head]) sum = hn::Zero(kFloats);
  }
  for (int first = 0; first < slab.count; first += kSpan, weights += kLanes) {
    SPARSETILE_UNROLL
    for (int key = 0; key < kSpan; ++key) {
      if (key % 2 == 0) prefetcher.step();
      const float* row = static_cast<const float*>(slab.rows[first + key]) + slab.first_word;
      Floats values[kSlabVectors];
      SPARSETILE_UNROLL
      for (int v = 0; v < kSlabVectors; ++v) values[v] = hn::LoadU(kFloats, row + v * kLanes);
      SPARSETILE_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        const Floats weight = hn::Set(kFloats, weights[score_offset(head) + key]);
        SPARSETILE_UNROLL
        for (int v = 0; v < kSlabVectors; ++v) {
          sums[head][v] = Operands::multiply_add(weight, values[v], sums[head][v]);
        }
      }
    }
  }
  SPARSETILE_UNROLL
  for (int head = 0; head < kHeads; ++head) {
    const Floats factor = hn::Set(kFloats, decay[head * kSpan]);
    SPARSETILE_UNROLL
    for (int v = 0; v < kSlabVectors; ++v) {
      float* to = out + head * out_stride + v * kLanes;
      hn::Store(hn::MulAdd(hn::Load(kFloats, to), factor, sums[head][v]), kFloats, to);
    }
  }
  shared = prefetcher;
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
