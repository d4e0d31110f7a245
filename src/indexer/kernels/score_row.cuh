#pragma once

// A row of scores in global memory. It and the list of candidates are the two sources of a
// selection: `for_each(use)` has the block's threads call `use(key, position)` for every member,
// and `at(index)` gives one by its place in ascending order. Past the end both give keys that lose.

#include "indexer/kernels/radix.cuh"

namespace sparsetile::indexer {

/// With kPacked, the scores are contiguous float32.
template <bool kPacked>
class ScoreRow {
 public:
  /// Loads that a thread keeps in flight.
  static constexpr int kBatch = 8;

  ST_DEVICE ScoreRow(const Scores& scores, const Place& place, const Window& window)
      : window(window), origin(window.start) {
    const device::View<3>& view = scores.view;
    const int bytes = kPacked || view.type == device::Scalar::kFloat32 ? 4 : 2;
    row_ = {static_cast<u8*>(view.data) + offset_of(scores, place) * bytes,
            {view.strides[2]},
            view.type};
    if constexpr (kPacked) origin -= (reinterpret_cast<u64>(row_.data) / 4 + window.start) % 32;
  }

  /// `column + ahead`, where `ahead` is a constant that can go into the instruction.
  ST_DEVICE float score(i32 column, int ahead = 0) const {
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
  device::View<1> row_;
};

}  // namespace sparsetile::indexer
