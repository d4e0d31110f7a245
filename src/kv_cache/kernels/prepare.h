#pragma once

// From a step's entries to its tables. On the GPU a block's threads share an entry; the CPU runs
// the same code as a team of one.

#include "kv_cache/kernels/params.h"
#include "mask/kernels/params.h"

namespace sparsetile::kv {

struct Team {
  i32 member;
  i32 size;
};

constexpr void patch_pages(const PrepareParams& params, const Entry& entry, i32 b, Team team) {
  i32* row = params.tables.pages + i64{b} * params.tables.width + entry.patch_begin;
  const i32* patch = params.message + entry.patch_at;
  const i32 count = entry.patch_end - entry.patch_begin;
  // The message lies in host memory, so several loads should be under way at once.
  constexpr int kInFlight = 4;
  i32 i = team.member;
  for (; i + (kInFlight - 1) * team.size < count; i += kInFlight * team.size) {
    i32 pages[kInFlight]{};
    for (int j = 0; j < kInFlight; ++j) pages[j] = patch[i + j * team.size];
    for (int j = 0; j < kInFlight; ++j) row[i + j * team.size] = pages[j];
  }
  for (; i < count; i += team.size) row[i] = patch[i];
}

constexpr void write_sequence(const Tables& tables, const Entry& entry, i32 b) {
  tables.q_starts[b] = entry.q_begin;
  tables.field(kKeys)[b] = entry.past + entry.queries;
  tables.field(kPast)[b] = entry.past;
  tables.field(kOrigin)[b] = entry.q_begin - entry.past;
  tables.field(kSinkEnd)[b] = entry.sink_end;
  tables.field(kDropped)[b] = entry.dropped;
  tables.field(kSinks)[b] = entry.sinks;
  tables.field(kPlaceShift)[b] = entry.rope_shift - entry.dropped;
}

/// Needs the sequence's row of the page table.
constexpr void write_tokens(const PrepareParams& params, const Entry& entry, i32 b, Team team) {
  const Tables& tables = params.tables;
  const i32* row = tables.pages + i64{b} * tables.width;
  for (i32 i = team.member; i < entry.queries; i += team.size) {
    Node node{i, i, entry.queries};
    if (entry.tree_at != 0) {
      const i32* words = params.message + entry.tree_at + i64{i} * kWordsOf<Node>;
      node = {words[0], words[1], words[2]};
    }
    const i32 token = entry.q_begin + i;
    const i32 index = entry.past + i;
    const i32 place = entry.past + node.depth;
    tables.field(kSlot)[token] =
        row[index / tables.page_size] * tables.page_size + index % tables.page_size;
    tables.field(kSequence)[token] = b;
    tables.field(kRopePosition)[token] = place + entry.dropped - entry.rope_shift;
    tables.field(kPlace)[token] = place;
    tables.field(kHorizon)[token] = place - entry.window;
    tables.field(kEntry)[token] = node.entry;
    tables.field(kExit)[token] = node.exit;
  }
}

constexpr void write_frequencies(const PrepareParams& params, const Entry& entry, i32 b,
                                 Team team) {
  const i32 pairs = params.spectrum.pairing.pairs;
  if (b >= params.tables.frequency_rows || team.member >= pairs) return;
  const rope::Frequencies frequencies(params.spectrum, entry.rope_length);
  frequencies.for_each(team.member, team.size, [&](i32 pair, u64 frequency) {
    params.tables.frequencies[b * pairs + pair] = frequency;
    if (params.tables.radians == nullptr) return;
    params.tables.radians[b * pairs + pair] = static_cast<float>(
        static_cast<double>(static_cast<i64>(frequency >> 1)) * (6.283185307179586 * 0x1p-63));
  });
}

/// The bits of a word of columns that lie before `column`.
constexpr u32 columns_before(i32 word, i32 column) {
  const i32 count = column - word * mask::kWordColumns;
  return count <= 0 ? 0 : count >= mask::kWordColumns ? ~0U : (1U << count) - 1;
}

/// The block lists of the cache's mask. They go with `causal`, which cuts the diagonal.
constexpr void write_lists(const Tables& tables, const Entry& entry, i32 b, Team team) {
  constexpr i32 kSide = 1 << kBlockShift;
  const mask::Blocks& lists = tables.lists;
  const bool tree = entry.tree_at != 0;
  const i32 last_word = ((entry.past + entry.queries - 1) >> kBlockShift) / mask::kWordColumns;
  for (i32 row = team.member; row * kSide < entry.queries; row += team.size) {
    const i32 row_end = entry.queries - row * kSide < kSide ? entry.queries : (row + 1) * kSide;
    // Bounds on the places of the row's queries.
    const i32 lowest = entry.past + (tree ? 0 : row * kSide);
    const i32 highest = entry.past + row_end - 1;
    const i64 at = mask::packed_row(kBlockShift, b, entry.q_begin) + row;
    mask::RowSpan span{};
    for (i32 word = 0; word <= last_word; ++word) {
      const u32 reached = columns_before(word, (highest >> kBlockShift) + 1);
      const u32 for_some = columns_before(word, (entry.sinks + kSide - 1) >> kBlockShift) |
                           ~columns_before(word, (lowest - entry.window + 1) >> kBlockShift);
      const u32 for_all = columns_before(word, entry.sinks >> kBlockShift) |
                          ~columns_before(word, (highest - entry.window + kSide) >> kBlockShift);
      const u32 linear = tree ? columns_before(word, entry.past >> kBlockShift) : ~0U;
      lists.bits[at * lists.words + word] = {reached & for_some, reached & for_all & linear};
      mask::extend(span, word, reached & for_some);
    }
    lists.spans[at] = span;
  }
}

/// All but the page table, which must be patched first.
constexpr void write_tables(const PrepareParams& params, const Entry& entry, i32 b, Team team) {
  if (team.member == 0) write_sequence(params.tables, entry, b);
  write_tokens(params, entry, b, team);
  write_frequencies(params, entry, b, team);
  write_lists(params.tables, entry, b, team);
}

/// A graph has `max_seqs` sequences. Those that the step lacks are empty.
constexpr void write_absent(const PrepareParams& params, Team team) {
  for (i32 b = params.count + team.member; b <= params.tables.max_seqs; b += team.size) {
    params.tables.q_starts[b] = params.tokens;
    if (b < params.tables.max_seqs) params.tables.field(kKeys)[b] = 0;
  }
}

}  // namespace sparsetile::kv
