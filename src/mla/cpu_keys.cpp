#include "mla/cpu_keys.h"

#include <algorithm>

#include "cpu/rows.h"

namespace sparsetile::mla {
namespace {

constexpr std::int64_t kShortestSegment = 256;

}  // namespace

KeyList::KeyList(const Problem& problem, const Source& source, const Query& query)
    : source_(source), query_(query) {
  if (!query.place) return;
  visible_ = visible_rows(problem);
  entries_ = source.indices ? listed_entries() : visible_;
  segment_entries_ = std::max(
      kShortestSegment, round_up<std::int64_t>(ceil_div(entries_, kMaxSegments), cpu::kTileKeys));
}

std::int64_t KeyList::segments() const { return ceil_div(entries_, segment_entries_); }

std::int64_t KeyList::index(std::int64_t entry) const {
  if (!source_.indices) return entry;
  return integer_at(*source_.indices, query_.batch, query_.row, query_.group, entry);
}

std::int64_t KeyList::visible_rows(const Problem& problem) const {
  const auto [sequence, position, count] = *query_.place;
  std::int64_t visible = source_.rows();
  if (source_.kv_lengths) {
    visible = std::clamp<std::int64_t>(integer_at(*source_.kv_lengths, sequence), 0, visible);
    if (source_.causal) visible -= std::max<std::int64_t>(count - 1 - position, 0);
  } else if (source_.causal) {
    const std::int64_t offset =
        problem.q_offsets ? integer_at(*problem.q_offsets, sequence) : problem.q_offset;
    visible = (std::clamp(offset, -kMaxPosition, kMaxPosition) + position + 1) / source_.kv_stride;
  }
  return std::clamp<std::int64_t>(visible, 0, source_.rows());
}

std::int64_t KeyList::listed_entries() const {
  std::int64_t entries = source_.picks();
  if (source_.lengths) {
    entries = std::clamp<std::int64_t>(integer_at(*source_.lengths, query_.batch, query_.row), 0,
                                       entries);
  }
  // How far a list is padded must not move its cuts.
  while (entries > 0 && index(entries - 1) < 0) --entries;
  return entries;
}

void KeyList::append(std::int64_t segment, KeyAddresses& keys) const {
  const std::int64_t first = segment * segment_entries_;
  const std::int64_t last = std::min(first + segment_entries_, entries_);
  for (std::int64_t entry = first; entry < last; ++entry) {
    const std::int64_t row = index(entry);
    if (row < 0 || row >= visible_) continue;
    if (const Tensor* kv = source_.tensor()) {
      keys.rows.push_back(cpu::address_of(
          *kv,
          query_.batch * kv->strides[0] + row * kv->strides[1] + query_.group * kv->strides[2]));
      continue;
    }
    const pages::Layout& layout = *source_.pages();
    const std::int64_t slot =
        source_.block_table ? slot_of(layout, *source_.block_table, query_.place->sequence, row)
                            : row;
    if (slot < 0) continue;
    keys.rows.push_back(layout.row(slot));
    if (layout.format != PageFormat::kPlain) keys.scales.push_back(layout.scales(slot));
  }
}

}  // namespace sparsetile::mla
