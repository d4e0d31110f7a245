#include "cpu/attention.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace sparsetile::cpu {
namespace {

// Rows that lie an odd multiple of 256 bytes apart spread a slab over all sets of the cache.
std::int64_t conflict_free_stride(std::int64_t floats) {
  constexpr std::int64_t kUnit = 256 / sizeof(float);
  return (ceil_div(floats, kUnit) | 1) * kUnit;
}

}  // namespace

RowAttention::Operands::Operands(int staged_rows, std::int64_t words)
    : stride(conflict_free_stride(words)), staged(staged_rows * stride) {}

RowAttention::RowAttention(const Kernels& kernels, const Shape& shape)
    : kernels_(kernels),
      shape_(shape),
      format_(kernels, shape.query.dtype),
      words_(round_up<std::int64_t>(format_.words(shape.query.size), 2 * kernels.layout.span)),
      columns_(round_up<std::int64_t>(shape.value_dim, kernels.layout.slab_columns)),
      padded_heads_(round_up(shape.max_heads, kernels.layout.panel_heads)),
      keys_(kTileKeys, std::max(words_, format_.words(columns_))),
      values_(shape.separate_values ? kTileKeys : 0, columns_),
      pairs_(pairs_values_once(shape.max_heads) ? kTileKeys / 2 : 0, columns_),
      queries_(padded_heads_ * words_),
      zeros_(std::max(words_, columns_)),
      max_(padded_heads_ * kernels.layout.span),
      sum_(padded_heads_ * kernels.layout.span),
      out_(shape.max_heads * values_.stride) {
  if (!pairs_values_once(shape.max_heads)) return;
  for (int row = 0; row < kTileKeys / 2; ++row) {
    pairs_.rows[row] = pairs_.staged.data() + row * pairs_.stride;
  }
}

void RowAttention::set_queries(Rows queries) {
  heads_ = static_cast<int>(queries.size());
  Prefetcher(queries, shape_.query.contiguous_bytes(), 1).finish();
  float* words = keys_.staged.data();  // Padded with zeros, as a query is.
  for (int head = 0; head < heads_; ++head) {
    format_.load(shape_.query, queries[head], words);
    kernels_.pack_query(words, words_, head, queries_.data());
  }
}

void RowAttention::clear() {
  const int lanes = padded_heads_ * kernels_.layout.span;
  std::fill_n(max_.data(), lanes, -std::numeric_limits<float>::infinity());
  std::fill_n(sum_.data(), lanes, 0.0F);
  std::fill_n(out_.data(), heads_ * values_.stride, 0.0F);
}

// The products read `words` of each row: where it lies if they can, unless `copy` is set.
void RowAttention::prepare(const RowFormat& format, Rows rows, std::int64_t words, bool copy,
                           Operands& operands) const {
  const bool in_place = !copy && format_.matches(format) && format.size == format_.numbers(words);
  for (int key = 0; key < std::ssize(rows); ++key) {
    float* staged = operands.staged.data() + key * operands.stride;
    if (!in_place) format_.load(format, rows[key], staged);
    operands.rows[key] = in_place ? rows[key] : staged;
  }
  std::fill(operands.rows.begin() + std::ssize(rows), operands.rows.end(), zeros_.data());
}

void RowAttention::add(const Step& step) {
  const int panel_heads = kernels_.layout.panel_heads;
  if (!shape_.separate_values) {
    prepare(step.key_format, step.keys, words_, columns_ > step.key_format.size, keys_);
    values_.rows = keys_.rows;
  } else {
    // One head's rows often lie a power of two apart, and would evict each other between panels.
    const bool copy = heads_ > panel_heads;
    prepare(step.key_format, step.keys, words_, copy, keys_);
    prepare(step.value_format, step.values, format_.words(columns_), copy && !format_.pairs(),
            values_);
  }
  if (pairs_values_once(heads_)) {
    kernels_.pair_values(values_.rows.data(), round_up<int>(step.keys.size(), kKeyMultiple),
                         columns_, pairs_.staged.data(), pairs_.stride);
  }
  const int most = heads_ <= kTileHeads ? kTileHeads : kTileHeads / panel_heads * panel_heads;
  const std::size_t share = ceil_div<std::size_t>(step.upcoming.size(), ceil_div(heads_, most));
  Rows upcoming = step.upcoming;
  for (int first = 0; first < heads_; first += most) {
    const std::size_t fetched = std::min(share, upcoming.size());
    add_heads(step, first, std::min(most, heads_ - first), upcoming.first(fetched));
    upcoming = upcoming.subspan(fetched);
  }
}

void RowAttention::add_heads(const Step& step, int first, int heads, Rows upcoming) {
  KeySet some = keys_between(0, std::ssize(step.keys));
  KeySet all = some;
  if (!step.visible.empty()) {
    some = 0;
    for (const KeySet visible : step.visible.subspan(first, heads)) {
      some |= visible;
      all &= visible;
    }
  }
  if (some == 0) return;
  const auto [begin, end] = extent_of(some);
  const int span = kernels_.layout.span;
  (format_.pairs() ? kernels_.attend_bfloat16 : kernels_.attend_float32)({
      .queries = queries_.data() + first * words_,
      .heads = heads,
      .words = words_,
      .keys = &keys_.rows[begin],
      .values = &values_.rows[begin],
      .value_pairs = pairs_values_once(heads_) ? &pairs_.rows[begin / 2] : nullptr,
      .count = end - begin,
      .columns = columns_,
      .scale = step.scale,
      .softcap = step.softcap,
      .rescore = step.rescore,
      .visible = all == keys_between(begin, end) ? nullptr : &step.visible[first],
      .first_head = first,
      .first_key = begin,
      .max = max_.data() + first * span,
      .sum = sum_.data() + first * span,
      .out = out_.data() + first * values_.stride,
      .out_stride = values_.stride,
      .upcoming = upcoming,
      .upcoming_bytes = step.upcoming_bytes,
  });
}

Sums RowAttention::sums(int head) const {
  const int span = kernels_.layout.span;
  const float* parts = sum_.data() + head * span;
  return {.max = max_.data()[head * span],
          .denominator = std::accumulate(parts, parts + span, 0.0F),
          .numerators = out_.data() + head * values_.stride};
}

}  // namespace sparsetile::cpu
