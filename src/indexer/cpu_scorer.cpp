#include "indexer/cpu_scorer.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace sparsetile::indexer {
namespace {

cpu::RowFormat key_format(const Scoring& scoring) {
  const DType dtype = scoring.q.dtype;
  const bool plain = scoring.keys.format == PageFormat::kPlain;
  return {.dtype = dtype,
          .size = scoring.head_dim(),
          .step = plain ? scoring.keys.column_stride / size_of(dtype) : 1};
}

// Padding to at least one `multiple` makes no heads, or no numbers, an ordinary case.
std::int64_t padded(std::int64_t count, std::int64_t multiple) {
  return round_up(std::max<std::int64_t>(count, 1), multiple);
}

// The next tile of columns, from `from` on, that some window reaches. Empty at the end.
Columns next_tile(std::span<const Columns> windows, std::int64_t from) {
  Columns rest;
  for (const Columns& window : windows) {
    rest = rest.joined(window.within({.begin = from, .end = window.end}));
  }
  return rest.within({.begin = rest.begin, .end = rest.begin + cpu::kIndexTileKeys});
}

}  // namespace

Scorer::Scorer(const cpu::Kernels& kernels, const Scoring& scoring, int max_rows)
    : kernels_(kernels),
      scoring_(scoring),
      format_(kernels, scoring.q.dtype),
      key_format_(key_format(scoring)),
      words_(padded(format_.words(scoring.head_dim()), cpu::kIndexWordMultiple)),
      heads_(static_cast<int>(padded(scoring.heads(), kernels.index_heads))),
      queries_(words_ * heads_ * max_rows),
      weights_(std::int64_t{heads_} * max_rows),
      keys_(words_ * kRoom) {
  scales_.fill(1);
}

std::int64_t Scorer::bytes(const Scoring& scoring, int max_rows) {
  constexpr int kWidestPanel = 32;
  const std::int64_t rows = padded(scoring.heads(), kWidestPanel) * max_rows + kRoom;
  const std::int64_t words = padded(scoring.head_dim(), cpu::kIndexWordMultiple) + 1;
  return rows * words * std::int64_t{sizeof(float)} + std::int64_t{sizeof(Scorer)};
}

void Scorer::pack_query(int place, std::int64_t row) {
  const Tensor& q = scoring_.q;
  const Tensor& weights = scoring_.weights;
  const std::int64_t query_at = row_offset(q, row);
  const std::int64_t weights_at = row_offset(weights, row);
  const int panel = kernels_.index_heads;
  float* words = keys_.data();  // Free until the first tile, and padded as a query is.
  for (int head = 0; head < scoring_.heads(); ++head) {
    const std::int64_t at = std::int64_t{place} * heads_ + head;
    weights_.data()[at] =
        load_float(weights.data, weights.dtype, weights_at + head * weights.strides[2]);
    if (scoring_.head_dim() == 0) continue;
    format_.load(cpu::RowFormat::of(q), cpu::address_of(q, query_at + head * q.strides[2]), words);
    float* to = queries_.data() + (at - head % panel) * words_ + head % panel;
    for (std::int64_t word = 0; word < words_; ++word) to[word * panel] = words[word];
  }
}

void Scorer::locate(std::int64_t sequence, const Columns& columns, KeyTile& tile) const {
  const pages::Layout& keys = scoring_.keys;
  tile.columns = columns;
  tile.absent.clear();
  int present = 0;
  for (std::int64_t column = columns.begin, end = 0; column < columns.end; column = end) {
    end = std::min(columns.end, (column / keys.page_size + 1) * keys.page_size);
    const auto& table = scoring_.block_table;
    const std::int64_t slot = table ? pages::slot_of(keys, *table, sequence, column) : column;
    if (slot < 0) {
      tile.absent.push_back({.begin = column, .end = end});
      continue;
    }
    const std::byte* row = keys.row(slot);
    const std::byte* scale = keys.scales(slot);
    for (std::int64_t i = 0; i < end - column; ++i, ++present) {
      tile.rows[present] = row + i * keys.row_stride;
      tile.scales[present] = scale + i * keys.scale_stride;
      tile.places[present] = static_cast<int>(column + i - columns.begin);
    }
  }
  tile.present = present;
}

void Scorer::stage(const KeyTile& tile) {
  if (const auto& scales = scoring_.k_scale) {
    const std::int64_t step = scales->strides[0];
    cpu::load_row(kernels_, {.dtype = scales->dtype, .size = tile.columns.size(), .step = step},
                  cpu::address_of(*scales, tile.columns.begin * step), scales_.data());
  } else if (scoring_.keys.format != PageFormat::kPlain) {
    for (int i = 0; i < tile.present; ++i) {
      std::memcpy(&scales_[tile.places[i]], tile.scales[i], sizeof(float));
    }
  }
  if (key_format_.size == 0) return;
  // Rows that follow each other without padding are converted as one.
  const bool joinable = key_format_.step == 1 && key_format_.size == format_.numbers(words_);
  const std::int64_t row_bytes = key_format_.contiguous_bytes();
  for (int first = 0, end = 0; first < tile.present; first = end) {
    for (end = first + 1; joinable && end < tile.present; ++end) {
      const void* next = static_cast<const std::byte*>(tile.rows[end - 1]) + row_bytes;
      if (tile.rows[end] != next || tile.places[end] != tile.places[end - 1] + 1) break;
    }
    cpu::RowFormat run = key_format_;
    run.size *= end - first;
    format_.load(run, tile.rows[first], keys_.data() + tile.places[first] * words_);
  }
}

std::span<const float> Scorer::score(int row, const KeyTile& tile, const Columns& columns,
                                     std::span<const void* const> upcoming) {
  const std::int64_t first = columns.begin - tile.columns.begin;
  if (tile.present > 0) {
    (format_.pairs() ? kernels_.index_bfloat16 : kernels_.index_float32)({
        .queries = queries_.data() + words_ * heads_ * row,
        .weights = weights_.data() + std::int64_t{heads_} * row,
        .heads = heads_,
        .words = words_,
        .keys = keys_.data() + first * words_,
        .scales = scales_.data() + first,
        .count = static_cast<int>(columns.size()),
        .scores = scores_.data() + first,
        .upcoming = upcoming,
        .upcoming_bytes = key_format_.contiguous_bytes(),
    });
  }
  for (const Columns& absent : tile.absent) {
    std::fill_n(scores_.begin() + (absent.begin - tile.columns.begin), absent.size(),
                -std::numeric_limits<float>::infinity());
  }
  return std::span(scores_).subspan(first, columns.size());
}

void Scorer::scan(const RowBlock& block, std::span<const Columns> windows, const ScoreSink& sink) {
  for (int row = 0; row < block.rows; ++row) {
    if (windows[row].size() > 0) pack_query(row, block.first + row);
  }
  KeyTile* tile = tiles_.data();
  KeyTile* next = tile + 1;
  locate(block.sequence, next_tile(windows, 0), *tile);
  for (; tile->columns.size() > 0; std::swap(tile, next)) {
    locate(block.sequence, next_tile(windows, tile->columns.end), *next);
    stage(*tile);
    auto upcoming = std::span(next->rows).first(next->present);
    for (int row = 0; row < block.rows; ++row) {
      const Columns columns = windows[row].within(tile->columns);
      if (columns.size() == 0) continue;
      sink(row, columns.begin, score(row, *tile, columns, std::exchange(upcoming, {})));
    }
  }
}

}  // namespace sparsetile::indexer
