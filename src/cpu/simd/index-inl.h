// The indexer's scores. Heads lie along a vector, and meet one broadcast word of a key.

#if defined(SPARSETILE_CPU_SIMD_INDEX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_INDEX_INL_H
#undef SPARSETILE_CPU_SIMD_INDEX_INL_H
#else
#define SPARSETILE_CPU_SIMD_INDEX_INL_H
#endif

#include "cpu/simd/attend-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

constexpr int kIndexVectors = 2;
constexpr int kIndexHeads = kIndexVectors * kLanes;
constexpr int kIndexKeys = kHas32Registers ? 8 : 6;
static_assert(kIndexTileKeys % kIndexKeys == 0 && kIndexKeys + kSpan <= kIndexSlack);

/// Adds to each key's vector of `parts` the weighted, rectified products with a panel of heads.
template <class Operands>
HWY_INLINE void index_block(const IndexTile& tile, int head, const float* keys, float* parts,
                            Prefetcher& prefetcher) {
  Floats sums[kIndexKeys][kIndexVectors];
  SPARSETILE_UNROLL
  for (int key = 0; key < kIndexKeys; ++key) {
    SPARSETILE_UNROLL
    for (Floats& sum : sums[key]) sum = hn::Zero(kFloats);
  }
  const std::int64_t words = tile.words;
  const float* panel = tile.queries + head * words;
  for (const float* end = keys + words; keys != end; keys += kIndexWordMultiple) {
    prefetcher.step();
    SPARSETILE_UNROLL
    for (int word = 0; word < kIndexWordMultiple; ++word, panel += kIndexHeads) {
      Floats queries[kIndexVectors];
      SPARSETILE_UNROLL
      for (int v = 0; v < kIndexVectors; ++v) queries[v] = hn::Load(kFloats, panel + v * kLanes);
      SPARSETILE_UNROLL
      for (int key = 0; key < kIndexKeys; ++key) {
        const Floats number = hn::Set(kFloats, keys[key * words + word]);
        SPARSETILE_UNROLL
        for (int v = 0; v < kIndexVectors; ++v) {
          sums[key][v] = Operands::multiply_add(queries[v], number, sums[key][v]);
        }
      }
    }
  }
  SPARSETILE_UNROLL
  for (int key = 0; key < kIndexKeys; ++key) {
    Floats part = head == 0 ? hn::Zero(kFloats) : hn::Load(kFloats, parts + key * kLanes);
    SPARSETILE_UNROLL
    for (int v = 0; v < kIndexVectors; ++v) {
      // In this order, x86's maximum keeps a NaN.
      const Floats rectified = hn::Max(hn::Zero(kFloats), sums[key][v]);
      part = hn::MulAdd(rectified, hn::Load(kFloats, tile.weights + head + v * kLanes), part);
    }
    hn::Store(part, kFloats, parts + key * kLanes);
  }
}

/// Adds up each key's vector in the same order, so that equal keys tie.
HWY_INLINE void sum_parts(const IndexTile& tile, float* parts) {
  constexpr hn::CappedTag<float, kSpan> kKeys;
  for (int first = 0; first < tile.count; first += kSpan, parts += kSpan * kLanes) {
    Floats vectors[kSpan];
    SPARSETILE_UNROLL
    for (int key = 0; key < kSpan; ++key) vectors[key] = hn::Load(kFloats, parts + key * kLanes);
    hn::Store(sum_spans(vectors), kFloats, parts);
    auto total = hn::Load(kKeys, parts);
    SPARSETILE_UNROLL
    for (int at = kSpan; at < kLanes; at += kSpan) {
      total = hn::Add(total, hn::Load(kKeys, parts + at));
    }
    hn::StoreU(hn::Mul(total, hn::LoadU(kKeys, tile.scales + first)), kKeys, tile.scores + first);
  }
}

template <class Operands>
void index_scores(const IndexTile& tile) {
  HWY_ALIGN float parts[kIndexTileKeys * kLanes];
  const int keys = round_up(tile.count, kSpan);
  const std::int64_t blocks = ceil_div(tile.heads, kIndexHeads) * ceil_div(keys, kIndexKeys);
  Prefetcher prefetcher(tile.upcoming, tile.upcoming_bytes,
                        blocks * tile.words / kIndexWordMultiple);
  for (int head = 0; head < tile.heads; head += kIndexHeads) {
    for (int key = 0; key < keys; key += kIndexKeys) {
      index_block<Operands>(tile, head, tile.keys + key * tile.words, parts + key * kLanes,
                            prefetcher);
    }
  }
  prefetcher.finish();
  sum_parts(tile, parts);
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
