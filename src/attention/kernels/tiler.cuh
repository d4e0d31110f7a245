#pragma once

// Cuts the queries of some streams into tiles. A stream is the keys and values of one head of one
// batch. This is the one place that reads starts, lengths and offsets, and it trusts none of them.

#include "attention/kernels/runs.cuh"

namespace sparsetile::attn {

template <class Team>
class Tiler {
 public:
  /// The whole team makes it. `memory` is as for Runs.
  ST_DEVICE Tiler(const Tiling& tiling, const Visibility& visibility, u32 first_stream, u32 streams,
                  i32* memory, typename Team::Scratch& scratch)
      : tiling_(tiling),
        visibility_(visibility),
        runs_(tiling, memory),
        first_stream_(first_stream),
        streams_(streams),
        stream_tiles_(ragged() ? runs_.find(scratch) : count_tiles(tiling, tiling.batch.queries)) {}

  /// Among the call's tiles.
  ST_DEVICE u32 first() const { return first_stream_ * stream_tiles_; }
  ST_DEVICE u32 count() const { return streams_ * stream_tiles_; }

  /// A stream's tiles are numbered by query, and then by head. Ragged streams take turns, so that
  /// the heads of a page are read at about the same time.
  ST_DEVICE QueryTile describe(u32 index) const {
    const u32 inner = ragged() ? streams_ : stream_tiles_;
    const u32 stream = first_stream_ + (ragged() ? index % inner : index / inner);
    u32 number = ragged() ? index / inner : index % inner;
    QueryTile tile{};
    tile.batch = tiling_.kv_heads.divide(stream);
    const int run = ragged() ? runs_.run_of(number) : tile.batch + 1;
    if (ragged()) number -= runs_.first_tile(run);
    const mask::DeviceSequence sequence =
        ragged() ? runs_.sequence(run) : mask::sequence_at(tiling_.batch, tile.batch, 0);
    const Cut& cut = cut_for(tiling_, sequence.queries);
    tile.packing = cut.packing;
    tile.readers = cut.tiles(sequence.queries);
    tile.kv_head = tiling_.kv_heads.remainder(stream);
    tile.head =
        (tile.kv_head * cut.head_runs.value + cut.head_runs.remainder(number)) * tile.packing.heads;
    tile.query = cut.head_runs.divide(number) * tile.packing.queries;
    tile.row = sequence.q_begin + tile.query;
    tile.queries = mask::least<int>(sequence.queries - tile.query, tile.packing.queries);
    if (sequence.keys == 0) return tile;

    tile.sequence = run - 1;
    tile.position = sequence.q_offset + tile.query;
    tile.key_row = sequence.kv_begin;
    tile.past = sequence.keys - sequence.queries;
    tile.steps = bound_keys(tile, sequence.keys);
    return tile;
  }

 private:
  ST_DEVICE bool ragged() const { return tiling_.batch.q_starts.data != nullptr; }

  /// Sets the tile's range of keys, and estimates its steps.
  ST_DEVICE int bound_keys(QueryTile& tile, int keys) const {
    const mask::Blocks& blocks = visibility_.blocks;
    i64 first = device::clamp<i64>(tile.position + i64{1} - visibility_.window, 0, keys);
    i64 end =
        visibility_.causal ? device::clamp<i64>(tile.position + i64{tile.queries}, 0, keys) : keys;
    i64 visited = keys;
    if (blocks.bits != nullptr) {
      const mask::RowSpan span = joint_span(tile);
      first = device::clamp<i64>(i64{span.first} << blocks.column_shift, first, keys);
      end = device::clamp<i64>(i64{span.end} << blocks.column_shift, 0, end);
      visited = i64{span.count} << blocks.column_shift;
    }
    if (first >= end) return 0;
    tile.first_key = static_cast<int>(first);
    tile.end_key = static_cast<int>(end);
    const int shift = tiling_.step_shift;
    const int spanned = tile.end_key - (tile.first_key >> shift << shift);
    return ((static_cast<int>(device::clamp<i64>(visited, 0, spanned)) - 1) >> shift) + 1;
  }

  /// The span of all the tile's rows of blocks, with the count of the longest.
  ST_DEVICE mask::RowSpan joint_span(const QueryTile& tile) const {
    const mask::Blocks& blocks = visibility_.blocks;
    const i64 first_row = first_block_row(blocks, tile);
    const int last = (tile.query + tile.queries - 1) >> blocks.row_shift;
    mask::RowSpan joint{};
    for (int row = tile.query >> blocks.row_shift; row <= last && row < blocks.rows; ++row) {
      const mask::RowSpan span = mask::span_of(blocks, first_row + row);
      if (span.count == 0) continue;
      if (joint.count == 0 || span.first < joint.first) joint.first = span.first;
      if (span.end > joint.end) joint.end = span.end;
      if (span.count > joint.count) joint.count = span.count;
    }
    return joint;
  }

  const Tiling& tiling_;
  const Visibility& visibility_;
  Runs<Team> runs_;
  u32 first_stream_;
  u32 streams_;
  u32 stream_tiles_;
};

}  // namespace sparsetile::attn
