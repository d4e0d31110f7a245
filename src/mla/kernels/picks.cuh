#pragma once

// Items, and the lists of picks that their queries see.

#include "device/view.cuh"
#include "mla/kernels/storage.h"

namespace sparsetile::mla {

ST_DEVICE Item decode_item(const Tiling& tiling, u32 index) {
  const u32 head_block = index % tiling.head_blocks;
  index /= tiling.head_blocks;
  const u32 query_tile = index % tiling.query_tiles;
  index /= tiling.query_tiles;
  return {
      static_cast<i32>(index / tiling.groups), static_cast<i32>(query_tile) * tiling.tile_queries,
      static_cast<u16>(index % tiling.groups), static_cast<u16>(head_block * tiling.tile_heads)};
}

/// The item's queries that exist: the last tile of a sequence may be short.
ST_DEVICE int queries_in(const Tiling& tiling, const Item& item) {
  return device::clamp(tiling.queries - item.query, 0, tiling.tile_queries);
}

/// How many leading rows of kv a query may see.
ST_DEVICE u32 visible_rows(const Picks& picks, int batch, int query) {
  if (!picks.causal) return picks.keys;
  constexpr i64 kLimit = i64{1} << 62;
  const i64 offset =
      picks.q_offsets.data == nullptr
          ? picks.q_offset
          : device::clamp(device::load_integer(picks.q_offsets, batch), -kLimit, kLimit);
  const i64 tokens = offset + query + 1;
  const i64 rows = picks.kv_stride == 1 ? tokens : tokens / picks.kv_stride;
  return static_cast<u32>(device::clamp<i64>(rows, 0, picks.keys));
}

/// One query's list, with indices of type Index.
template <class Index>
class PickList {
 public:
  ST_DEVICE PickList(const Picks& picks, int batch, int query, int group)
      : picks_(picks),
        first_(device::address_of<const Index>(picks.indices, batch, query, group)),
        length_(picks.count),
        visible_(visible_rows(picks, batch, query)) {
    if (picks.lengths.data != nullptr) {
      const i64 length = device::load_integer(picks.lengths, batch, query);
      length_ = static_cast<int>(device::clamp<i64>(length, 0, picks.count));
    }
  }

  ST_DEVICE int length() const { return length_; }
  ST_DEVICE const Index* address(int entry) const {
    return first_ + entry * picks_.indices.strides[3];
  }

  /// Reads the entries `first`, `first + spacing` and so on, all in flight at once. An entry that
  /// is absent, hidden or past the end gives -1.
  template <int kCount>
  ST_DEVICE void read(i32 (&rows)[kCount], int first, int spacing) const {
    Index indices[kCount];
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      indices[i] = first + i * spacing < length_ ? *address(first + i * spacing) : -1;
    }
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const bool present = indices[i] >= 0 && indices[i] < static_cast<Index>(visible_);
      rows[i] = present ? static_cast<i32>(indices[i]) : -1;
    }
  }

 private:
  const Picks& picks_;
  const Index* first_;
  int length_;
  u32 visible_;
};

}  // namespace sparsetile::mla
