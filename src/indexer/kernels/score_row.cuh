#pragma once

// A row of scores in global memory. It and the list of candidates are the two sources of a
// selection: `for_each(use)` has the block's threads call `use(key, position)` for every member,
// and `at(index)` gives one by its place in ascending order. Past the end both give keys that lose.

#include "indexer/kernels/radix.cuh"

namespace sparsetile::indexer {

inline constexpr int kHalfBits = 16;

enum class RowForm : u8 {
  kAny,
  /// Contiguous float32.
  kPacked,
  /// As ScoringForm::kHalves writes it.
  kHalves,
  /// Only its upper halves: the scores rounded towards zero, which keeps their order but for ties.
  kUpperHalves,
};

template <RowForm kForm>
class ScoreRow {
  static constexpr bool kPacked = kForm != RowForm::kAny;
  static constexpr bool kHalved = kForm == RowForm::kHalves || kForm == RowForm::kUpperHalves;

 public:
  /// The low bits of a key that this form lacks.
  static constexpr int kLostBits = kForm == RowForm::kUpperHalves ? kHalfBits : 0;
  /// Loads that a thread keeps in flight.
  static constexpr int kBatch = 8;

  ST_DEVICE ScoreRow(const Scores& scores, const Place& place, const Window& window)
      : window(window), origin(window.start) {
    const device::View<3>& view = scores.view;
    const int bytes = kPacked || view.type == device::Scalar::kFloat32 ? 4 : 2;
    row_ = {static_cast<u8*>(view.data) + offset_of(scores, place) * bytes,
            {view.strides[kHalved ? 1 : 2]},
            view.type};
    if constexpr (kPacked) {
      constexpr int kStep = kHalved ? 2 : 4;
      origin -= (reinterpret_cast<u64>(row_.data) / kStep + window.start) % (128 / kStep);
    }
  }

  ST_DEVICE static u32 key(float score) { return key_of(score) >> kLostBits << kLostBits; }

  ST_DEVICE const u16* upper_half(i32 column) const {
    return static_cast<const u16*>(row_.data) + column;
  }

  /// `column + ahead`, where `ahead` is a constant that can go into the instruction.
  ST_DEVICE float score(i32 column, int ahead = 0) const {
    if constexpr (kHalved) {
      const u32 lower = kLostBits > 0 ? 0 : (upper_half(column) + row_.strides[0])[ahead];
      return ptx::bits_to_float(u32{upper_half(column)[ahead]} << 16 | lower);
    }
    if constexpr (kPacked) return (static_cast<const float*>(row_.data) + column)[ahead];
    return device::load_float(row_, column + ahead);
  }

  ST_DEVICE float score_or_lowest(i32 column, int ahead = 0) const {
    return window.holds(column + ahead) ? score(column, ahead)
                                        : ptx::bits_to_float(kMinusInfinityBits);
  }

  /// Whether `load_four` can read `count` columns from `first` on.
  ST_DEVICE bool has_fours(i32 first, i32 count) const {
    return kPacked && first >= window.start && first + count <= window.end;
  }

  /// `column + ahead` is `origin` plus a multiple of 4.
  ST_DEVICE void load_four(float* scores, i32 column, int ahead = 0) const {
    static_assert(kForm != RowForm::kHalves);
    if constexpr (kForm == RowForm::kUpperHalves) {
      const u64 four = *reinterpret_cast<const u64*>(upper_half(column) + ahead);
      ST_UNROLL
      for (int i = 0; i < 4; ++i)
        scores[i] = ptx::bits_to_float(static_cast<u32>(four >> 16 * i) << 16);
      return;
    }
    const device::Words4 four = *reinterpret_cast<const device::Words4*>(
        static_cast<const float*>(row_.data) + column + ahead);
    ST_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] = ptx::bits_to_float(four.word[i]);
  }

  ST_DEVICE i32 size() const { return window.length(); }

  ST_DEVICE Candidate at(i32 index) const {
    return {key_of(score_or_lowest(window.start + index)), window.start + index};
  }

  template <class Use>
  ST_DEVICE void for_each(const Use& use) const {
    ST_NO_UNROLL
    for (i32 first = window.start + ptx::thread_index(); first < window.end;
         first += kBatch * kSelectThreads) {
      float scores[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) scores[i] = score_or_lowest(first, i * kSelectThreads);
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) use(key_of(scores[i]), first + i * kSelectThreads);
    }
  }

  Window window;
  /// The window's start, or the column before it that starts a line of memory. It may be negative.
  i32 origin;

 private:
  /// With halves, its stride is from the upper one to the lower.
  device::View<1> row_;
};

}  // namespace sparsetile::indexer
