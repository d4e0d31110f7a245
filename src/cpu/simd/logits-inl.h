// What may happen to a tile's dot products before the softmax, in order.

#if defined(SPARSETILE_CPU_SIMD_LOGITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSETILE_CPU_SIMD_LOGITS_INL_H
#undef SPARSETILE_CPU_SIMD_LOGITS_INL_H
#else
#define SPARSETILE_CPU_SIMD_LOGITS_INL_H
#endif

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsetile::cpu::HWY_NAMESPACE {

HWY_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats one = hn::Set(kFloats, 1);
  const Floats decay = exp_nonpositive(hn::Mul(hn::Abs(x), hn::Set(kFloats, -2)));
  const Floats far = hn::CopySignToAbs(hn::Div(hn::Sub(one, decay), hn::Add(one, decay)), x);
  // Near 0 that difference cancels, and Taylor's series takes over.
  const Floats square = hn::Mul(x, x);
  Floats series = hn::Set(kFloats, 62.0F / 2835);
  SPARSETILE_UNROLL
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
    series = hn::MulAdd(series, square, hn::Set(kFloats, term));
  }
  return hn::IfThenElse(hn::Lt(square, hn::Set(kFloats, 0.09F)), hn::Mul(series, x), far);
}

inline void scale_and_cap(const Tile& tile, int keys, float* scores) {
  const Floats scale = hn::Set(kFloats, tile.scale);
  const Floats cap = hn::Set(kFloats, tile.softcap);
  for (int head = 0; head < tile.heads; head += kVectorHeads) {
    for (int key = 0; key < keys; key += kSpan) {
      float* at = scores + score_offset(head) + key * kVectorHeads;
      Floats logits = hn::Mul(hn::Load(kFloats, at), scale);
      if (tile.softcap != 0) logits = hn::Mul(cap, hyperbolic_tangent(hn::Div(logits, cap)));
      hn::Store(logits, kFloats, at);
    }
  }
}

inline void rescore(const Tile& tile, int keys, float* scores) {
  HWY_ALIGN float rows[kTileHeads * kTileKeys];
  const auto for_each_span = [&](const auto& visit) {
    for (int head = 0; head < tile.heads; ++head) {
      for (int key = 0; key < keys; key += kSpan) {
        visit(rows + head * kTileKeys + key, scores + score_offset(head) + key * kVectorHeads);
      }
    }
  };
  for_each_span([](float* row, float* score) { std::memcpy(row, score, kSpan * sizeof *row); });
  (*tile.rescore)({.first_head = tile.first_head,
                   .heads = tile.heads,
                   .first_key = tile.first_key,
                   .keys = tile.count,
                   .logits = rows});
  for_each_span([](float* row, float* score) { std::memcpy(score, row, kSpan * sizeof *row); });
}

inline void hide(const Tile& tile, int keys, float* scores) {
  constexpr int kWordBits = 32;
  const Floats none = hn::Set(kFloats, -std::numeric_limits<float>::infinity());
  for (int head = 0; head < tile.heads; head += kVectorHeads) {
    for (int first = 0; first < keys; first += kWordBits) {
      HWY_ALIGN std::uint32_t lanes[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const KeySet visible = tile.visible[std::min(head + lane / kSpan, tile.heads - 1)];
        lanes[lane] =
            static_cast<std::uint32_t>(visible >> tile.first_key >> first) >> lane % kSpan;
      }
      Words bits = hn::Load(kWords, lanes);
      for (int key = first; key < std::min(first + kWordBits, keys); key += kSpan) {
        float* at = scores + score_offset(head) + key * kVectorHeads;
        const auto seen = hn::RebindMask(kFloats, hn::TestBit(bits, hn::Set(kWords, 1)));
        hn::Store(hn::IfThenElse(seen, hn::Load(kFloats, at), none), kFloats, at);
        bits = hn::ShiftRight<kSpan>(bits);
      }
    }
  }
}

/// Gives the factor that still has to multiply the scores.
HWY_INLINE float adjust_logits(const Tile& tile, int keys, float* scores) {
  if (tile.softcap == 0 && tile.rescore == nullptr && tile.visible == nullptr) return tile.scale;
  scale_and_cap(tile, keys, scores);
  if (tile.rescore != nullptr) rescore(tile, keys, scores);
  if (tile.visible != nullptr) hide(tile, keys, scores);
  return 1;
}

}  // namespace sparsetile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
