#include "cpu/attention.h"

#include <algorithm>
#include <array>
#include <cstring>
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

RowAttention::RowAttention(const Kernels& kernels, const Shape& shape)
    : kernels_(kernels),
      shape_(shape),
      bfloat16_words_(shape.query.dtype == DType::kBFloat16 && kernels.attend_bfloat16 != nullptr),
      words_(
          round_up<std::int64_t>(ceil_div<std::int64_t>(shape.query.size, bfloat16_words_ ? 2 : 1),
                                 2 * kernels.layout.span)),
      columns_(round_up<std::int64_t>(shape.value_dim, kernels.layout.slab_columns)),
      stride_(conflict_free_stride(std::max(words_, columns_))),
      padded_heads_(round_up(shape.max_heads, kernels.layout.panel_heads)),
      queries_(padded_heads_ * words_),
      staged_(kTileKeys * stride_),
      zeros_(stride_),
      max_(padded_heads_ * kernels.layout.span),
      sum_(padded_heads_ * kernels.layout.span),
      out_(shape.max_heads * stride_) {}

// Leaves the padding of `words` as it was: zero.
void RowAttention::to_words(const RowFormat& format, const void* row, float* words) const {
  if (!bfloat16_words_) return load_row(kernels_, format, row, words);
  const auto* from = static_cast<const std::uint16_t*>(row);
  if (format.step == 1) {
    std::memcpy(words, from, format.size * sizeof *from);
    return;
  }
  auto* to = reinterpret_cast<std::byte*>(words);
  for (std::int64_t i = 0; i < format.size; ++i) {
    std::memcpy(to + i * sizeof *from, from + i * format.step, sizeof *from);
  }
}

void RowAttention::pack_query(int head, const void* query) {
  const auto [span, panel_heads, slab_columns] = kernels_.layout;
  to_words(shape_.query, query, staged_.data());
  const int place = head % panel_heads;
  float* to = queries_.data() + (head - place) * words_ + place * span;
  for (std::int64_t word = 0; word < words_; word += span) {
    for (int i = 0; i < span; ++i) to[word * panel_heads + i] = staged_.data()[word + i];
  }
}

// Whether rows of this format can be multiplied where they lie.
bool RowAttention::is_operand(const RowFormat& format) const {
  return (bfloat16_words_ || format.dtype == DType::kFloat32) && format.step == 1 &&
         columns_ <= format.size && words_ * (bfloat16_words_ ? 2 : 1) == format.size;
}

void RowAttention::set_queries(std::span<const void* const> queries) {
  heads_ = static_cast<int>(queries.size());
  for (int head = 0; head < heads_; ++head) pack_query(head, queries[head]);
}

void RowAttention::clear() {
  const int lanes = padded_heads_ * kernels_.layout.span;
  std::fill_n(max_.data(), lanes, -std::numeric_limits<float>::infinity());
  std::fill_n(sum_.data(), lanes, 0.0F);
  std::fill_n(out_.data(), heads_ * stride_, 0.0F);
}

void RowAttention::add(const RowFormat& format, std::span<const void* const> rows, float scale,
                       std::span<const void* const> upcoming, std::int64_t upcoming_bytes) {
  const int count = static_cast<int>(rows.size());
  const bool in_place = is_operand(format);
  std::array<const void*, kTileKeys> operands{};
  for (int key = 0; key < count; ++key) {
    if (in_place) {
      operands[key] = rows[key];
    } else {
      float* words = staged_.data() + key * stride_;
      to_words(format, rows[key], words);
      operands[key] = words;
    }
  }
  std::fill(operands.begin() + count, operands.end(), zeros_.data());
  (bfloat16_words_ ? kernels_.attend_bfloat16 : kernels_.attend_float32)({
      .queries = queries_.data(),
      .heads = heads_,
      .words = words_,
      .keys = operands.data(),
      .values = operands.data(),
      .count = count,
      .columns = columns_,
      .scale = scale,
      .max = max_.data(),
      .sum = sum_.data(),
      .out = out_.data(),
      .out_stride = stride_,
      .upcoming = upcoming,
      .upcoming_bytes = upcoming_bytes,
  });
}

RowAttention::Sums RowAttention::sums(int head) const {
  const int span = kernels_.layout.span;
  const float* parts = sum_.data() + head * span;
  return {.max = max_.data()[head * span],
          .denominator = std::accumulate(parts, parts + span, 0.0F),
          .numerators = out_.data() + head * stride_};
}

}  // namespace sparsetile::cpu
