#include "indexer/cpu_selector.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace sparsetile::indexer {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kBatch = 256;  // scores that are filtered at once

// After a pruning there is room for k more, or for all that the row has.
std::int64_t capacity(std::int64_t k, std::int64_t columns) {
  return std::min(2 * k + kBatch, columns) + kBatch;
}

// Numbers the floats in ascending order, with 0 for both zeros.
std::int32_t rank_of(float value) {
  const auto bits = std::bit_cast<std::int32_t>(value);
  return bits < 0 ? -(bits & 0x7FFFFFFF) : bits;
}

float value_of(std::int32_t rank) {
  return rank < 0 ? -std::bit_cast<float>(-rank) : std::bit_cast<float>(rank);
}

/// The best k are the scores above `bar`, and the first `ties` that equal it.
struct Cut {
  float bar;
  int ties;
};

// Bisects the floats. There are more than k scores, and all are at least `floor`.
Cut find_cut(const cpu::Kernels& kernels, std::span<const float> scores, float floor, int k) {
  std::int32_t low = rank_of(floor);
  std::int32_t high = rank_of(kInfinity) + 1;
  int from_high = 0;
  while (low + 1 < high) {
    const std::int32_t middle = std::midpoint(low, high);
    const int count = kernels.count_at_least(scores, value_of(middle));
    if (count == k) return {.bar = value_of(middle), .ties = k};
    if (count > k) {
      low = middle;
    } else {
      high = middle;
      from_high = count;
    }
  }
  return {.bar = value_of(low), .ties = k - from_high};
}

}  // namespace

RowSelector::RowSelector(const cpu::Kernels& kernels, std::int64_t k, std::int64_t columns)
    : kernels_(kernels),
      k_(static_cast<int>(k)),
      scores_(capacity(k, columns)),
      positions_(scores_.size()) {
  clear();
}

std::int64_t RowSelector::bytes(std::int64_t k, std::int64_t columns) {
  return capacity(k, columns) * std::int64_t{sizeof(float) + sizeof(std::uint32_t)};
}

void RowSelector::clear() {
  count_ = 0;
  bar_ = -kInfinity;
}

// A later score that equals the bar has lost the tie, and NaN is above nothing.
void RowSelector::add(std::int64_t first_position, std::span<const float> scores) {
  for (std::size_t at = 0; at < scores.size(); at += kBatch) {
    if (room() < kBatch) prune();
    const auto batch = scores.subspan(at, std::min<std::size_t>(kBatch, scores.size() - at));
    count_ += kernels_.keep_above(batch, first_position + at, bar_, &scores_[count_],
                                  &positions_[count_]);
  }
}

void RowSelector::add(const Picks& part) {
  for (std::size_t i = 0; i < part.scores.size(); ++i) {
    if (room() == 0) prune();
    scores_[count_] = part.scores[i];
    positions_[count_] = part.positions[i];
    count_ += static_cast<int>(part.scores[i] > bar_);
  }
}

void RowSelector::prune() {
  if (count_ <= k_) return;
  auto [bar, ties] = find_cut(kernels_, std::span(scores_).first(count_), bar_, k_);
  int kept = 0;
  for (int i = 0, count = count_; i < count; ++i) {
    const float score = scores_[i];
    scores_[kept] = score;
    positions_[kept] = positions_[i];
    kept += static_cast<int>(score > bar);
    if (score == bar && ties-- > 0) ++kept;
  }
  count_ = kept;
  bar_ = bar;
}

std::span<const std::uint32_t> RowSelector::positions() {
  prune();
  return std::span(positions_).first(count_);
}

RowSelector::Picks RowSelector::picks() {
  prune();
  return {.scores = {scores_.begin(), scores_.begin() + count_},
          .positions = {positions_.begin(), positions_.begin() + count_}};
}

}  // namespace sparsetile::indexer
