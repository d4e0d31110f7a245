#include "attention/cpu_masks.h"

#include <algorithm>
#include <bit>

#include "attention/cpu_keys.h"

namespace sparsetile::attn {
namespace {

using cpu::keys_between;
using cpu::KeySet;
using cpu::kTileKeys;

KeySet nonzero_of(const float* row) {
  std::array<std::uint8_t, kTileKeys> flags{};
  for (int key = 0; key < kTileKeys; ++key) flags[key] = row[key] != 0 ? 1 : 0;
  static_assert(std::endian::native == std::endian::little);
  KeySet keys = 0;
  int shift = 0;
  for (const auto bytes : std::bit_cast<std::array<std::uint64_t, kTileKeys / 8>>(flags)) {
    keys |= (bytes * 0x0102040810204080 >> 56) << shift;  // gathers a bit of each byte
    shift += 8;
  }
  return keys;
}

}  // namespace

Masks::Masks(const Problem& problem) : problem_(problem) {
  if (problem.mask != nullptr) function_.emplace(*problem.mask);
}

void Masks::start(const Task& task, std::int64_t begin, std::int64_t end) {
  task_ = &task;
  begin_ = begin;
  end_ = std::min(end, task.sequence.keys);
  if (problem_.causal) end_ = std::min(end_, task.position() + task.queries);
  if (problem_.window != 0) begin_ = std::max(begin_, task.position() + 1 - problem_.window);
  if (!problem_.has_blocks() || begin_ >= end_) return;

  const mask::Blocks& blocks = problem_.blocks;
  const std::int64_t row = task.first_query >> blocks.row_shift;
  mask::RowSpan span{};
  if (row < blocks.rows) {
    list_ = mask::row_of(blocks, task.b, task.first_head, task.sequence.q_begin, row);
    span = mask::span_of(blocks, list_);
  }
  begin_ = std::max(begin_, std::int64_t{span.first} << blocks.column_shift);
  end_ = std::min(end_, std::int64_t{span.end} << blocks.column_shift);
}

KeyTile Masks::next_tile(std::int64_t from) const {
  const int shift = problem_.blocks.column_shift;
  const std::int64_t side = std::int64_t{1} << shift;
  for (from = std::max(from, begin_ / kTileKeys * kTileKeys); from < end_; from += kTileKeys) {
    KeyTile tile{.first = from, .listed = keys_between(begin_ - from, end_ - from)};
    const std::int64_t in_blocks =
        problem_.has_blocks() ? std::min<std::int64_t>(kTileKeys, end_ - from) : 0;
    for (std::int64_t key = 0; key < in_blocks; key += side) {
      const mask::Kind kind = mask::kind_of(problem_.blocks, list_, (from + key) >> shift);
      const KeySet keys = keys_between(key, key + side);
      if (kind == mask::Kind::kEmpty) tile.listed &= ~keys;
      if (kind == mask::Kind::kPartial) tile.partial |= tile.listed & keys;
    }
    if (tile.listed != 0 && problem_.paged()) {
      tile.listed = present_keys(problem_, *task_, from, tile.listed);
      tile.partial &= tile.listed;
    }
    if (tile.listed != 0) return tile;
  }
  return {};
}

std::span<KeySet> Masks::visible(const KeyTile& tile) {
  const Task& task = *task_;
  for (int query = 0; query < task.queries; ++query) {
    const std::int64_t end = task.position() + query + 1 - tile.first;
    KeySet keys = tile.listed;
    if (problem_.causal)
      keys &= keys_between(problem_.window != 0 ? end - problem_.window : 0, end);
    std::fill_n(&visible_[query * task.heads], task.heads, keys);
  }
  if (function_ && tile.partial != 0) {
    const int alike = problem_.mask->program().reads(mask::kHead) ? 1 : task.heads;
    for (int head = 0; head < task.heads; head += alike) apply_function(tile, head, alike);
  }
  return std::span(visible_).first(task.rows());
}

void Masks::apply_function(const KeyTile& tile, int first_head, int heads) {
  const Task& task = *task_;
  verdicts_.assign(std::size_t{kTileKeys} * task.queries, 0.0F);
  for (KeySet rest = tile.partial; rest != 0;) {
    const int begin = std::countr_zero(rest);
    const int keys = std::countr_one(rest >> begin);
    function_->apply({.b = task.b,
                      .h = task.first_head + first_head,
                      .q = task.position(),
                      .queries = task.queries,
                      .kv = tile.first + begin,
                      .keys = keys},
                     {.data = &verdicts_[begin], .query_stride = kTileKeys, .key_stride = 1});
    rest &= ~keys_between(begin, begin + keys);
  }
  for (int query = 0; query < task.queries; ++query) {
    const KeySet refused = nonzero_of(&verdicts_[query * kTileKeys]);
    for (KeySet& keys : std::span(visible_).subspan(query * task.heads + first_head, heads)) {
      keys &= ~refused;
    }
  }
}

}  // namespace sparsetile::attn
