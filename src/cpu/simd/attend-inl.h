// One step of attention, for each kind of operand.

#if defined(SPARSETILE_CPU_SIMD_ATTEND_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_ATTEND_INL_H
#undef SPARSETILE_CPU_SIMD_ATTEND_INL_H
#else
#define SPARSETILE_CPU_SIMD_ATTEND_INL_H
#endif

#include <cstring>

#include "core/arithmetic.h"
#include "cpu/simd/logits-inl.h"
#include "cpu/simd/products-inl.h"
#include "cpu/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

/// A word is a float32. Weights and values are used as they lie.
struct Float32Words {
  static constexpr int kNumbers = 1;

  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    // Left to choose the form, GCC copies, spills or reloads registers.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#else
    return hn::MulAdd(a, b, sum);
#endif
  }

  static HWY_INLINE void pack_weights(float* /*weights*/, int /*keys*/) {}

  static HWY_INLINE Slab slab(const Tile& tile, int keys, std::int64_t column) {
    return {.rows = tile.values, .first_word = column, .count = keys};
  }
};

#if HWY_TARGET == HWY_AVX3

/// Joins the bfloat16 of rows `i` and `i + kSpan` into words, for a slab from `column` on.
HWY_INLINE void pair_slab(const void* const* rows, int keys, std::int64_t column, float* pairs,
                          std::int64_t stride) {
  // Word i takes number i of the first vector (0 to 31) and of the second (32 to 63).
  const Words both = hn::Set(kWords, 0x10001);
  const Words lower = hn::Add(hn::Mul(hn::Iota(kWords, 0), both), hn::Set(kWords, 32 << 16));
  const Words upper = hn::Add(lower, hn::ShiftLeft<4>(both));
  for (int pair = 0; pair < keys / 2; ++pair, pairs += stride) {
    const int key = pair / kSpan * 2 * kSpan + pair % kSpan;
    const auto* first = static_cast<const std::uint16_t*>(rows[key]) + column;
    const auto* second = static_cast<const std::uint16_t*>(rows[key + kSpan]) + column;
    SPARSETILE_UNROLL
    for (int at = 0; at < kSlabColumns; at += 2 * kLanes) {
      const __m512i a = _mm512_loadu_si512(first + at);
      const __m512i b = _mm512_loadu_si512(second + at);
      _mm512_store_si512(pairs + at, _mm512_permutex2var_epi16(a, lower.raw, b));
      _mm512_store_si512(pairs + at + kLanes, _mm512_permutex2var_epi16(a, upper.raw, b));
    }
  }
}

inline void pair_values(const void* const* rows, int keys, std::int64_t columns, float* pairs,
                        std::int64_t stride) {
  for (std::int64_t column = 0; column < columns; column += kSlabColumns) {
    pair_slab(rows, keys, column, pairs + column, stride);
  }
}

/// A word is two bfloat16: neighbours in a query or a key, and for weights and values, the same
/// place in keys `i` and `i + kSpan`. Needs AVX512-BF16.
class BFloat16Words {
 public:
  static constexpr int kNumbers = 2;

  BFloat16Words() {
    for (int pair = 0; pair < kTileKeys / 2; ++pair) rows_[pair] = pairs_ + pair * kSlabColumns;
  }

  // An intrinsic would need a target of its own, which Highway 1.0.3 lacks.
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }

  static HWY_INLINE void pack_weights(float* weights, int keys) {
    const Words half = hn::Set(kWords, 0x8000);
    for (int key = 0; key < keys; key += 2 * kSpan) {
      const float* from = weights + key * kVectorHeads;
      const Words low = hn::Add(hn::BitCast(kWords, hn::Load(kFloats, from)), half);
      const Words high = hn::Add(hn::BitCast(kWords, hn::Load(kFloats, from + kLanes)), half);
      const Words pairs =
          hn::Or(hn::ShiftRight<16>(low), hn::And(high, hn::Set(kWords, 0xFFFF0000)));
      hn::Store(hn::BitCast(kFloats, pairs), kFloats, weights + key / 2 * kVectorHeads);
    }
  }

  HWY_INLINE Slab slab(const Tile& tile, int keys, std::int64_t column) {
    if (tile.value_pairs != nullptr) {
      return {.rows = tile.value_pairs, .first_word = column, .count = keys / 2};
    }
    pair_slab(tile.values, keys, column, pairs_, kSlabColumns);
    return {.rows = rows_, .first_word = 0, .count = keys / 2};
  }

 private:
  HWY_ALIGN float pairs_[kTileKeys / 2 * kSlabColumns];
  const void* rows_[kTileKeys / 2];
};

#endif

inline void pack_query(const float* words, std::int64_t count, int head, float* queries) {
  const int place = head % kPanelHeads;
  float* to = queries + (head - place) * count + place * kSpan;
  for (std::int64_t word = 0; word < count; word += kSpan) {
    std::memcpy(to + word * kPanelHeads, words + word, kSpan * sizeof *words);
  }
}

template <class Operands>
void attend(const Tile& tile) {
  constexpr int kHeads = round_up(kTileHeads, kVectorHeads);
  HWY_ALIGN float scores[kHeads * kTileKeys];
  HWY_ALIGN float decay[kHeads * kSpan];
  const int keys = round_up(tile.count, kKeyMultiple);
  Prefetcher prefetcher(tile.upcoming, tile.upcoming_bytes,
                        prefetch_steps(tile, keys, keys / Operands::kNumbers));

  for (int head = 0; head < tile.heads; head += kPanelHeads) {
    score_panel<Operands>(tile, head, keys, scores, prefetcher);
  }
  const float factor = adjust_logits(tile, keys, scores);
  for (int head = 0; head < tile.heads; head += kVectorHeads) {
    float* weights = scores + score_offset(head);
    hn::Store(softmax_step(tile, head, keys, factor, weights), kFloats, decay + head * kSpan);
    Operands::pack_weights(weights, keys);
  }
  Operands operands;
  for (std::int64_t column = 0; column < tile.columns; column += kSlabColumns) {
    const Slab slab = operands.slab(tile, keys, column);
    for (int head = 0; head < tile.heads; head += kStripHeads) {
      sum_strip<Operands>(slab, tile.heads - head, scores + score_offset(head),
                          decay + head * kSpan, tile.out + head * tile.out_stride + column,
                          tile.out_stride, prefetcher);
    }
  }
  prefetcher.finish();
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
