#pragma once

// Where a sequence's keys lie. This is the one place that reads the block table.

#include "attention/kernels/params.h"
#include "device/ptx/copy.cuh"
#include "device/view.cuh"

namespace sparsetile::attn {

/// The first two indices of a row of k or v. The page is -1 if there is no such row.
struct KeyPlace {
  int page = -1;
  int row = 0;
};

ST_DEVICE bool is_paged(const PageTable& pages) { return pages.entries.data != nullptr; }

/// -1 for an entry that names no page.
ST_DEVICE int page_at(const PageTable& pages, int sequence, u32 column) {
  const i64 page = device::load_integer(pages.entries, sequence, column);
  return static_cast<u64>(page) < static_cast<u64>(pages.count) ? static_cast<int>(page) : -1;
}

/// `key` lies within the sequence's clamped length, and so within the table.
ST_DEVICE KeyPlace find_in_pages(const PageTable& pages, int sequence, int key) {
  const u32 column = pages.size.divide(key);
  return {page_at(pages, sequence, column), static_cast<int>(key - column * pages.size.value)};
}

template <int kRank, class... Indices>
ST_DEVICE void prefetch_integer(const device::View<kRank>& view, Indices... indices) {
  const int words = view.type == device::Scalar::kInt64 ? 2 : 1;
  ptx::prefetch(static_cast<const i32*>(view.data) + device::offset_of(view, indices...) * words);
}

/// Brings a few entries into L2. Together, the numbers from 0 up cover the table from its left.
ST_DEVICE void prefetch_entries(const PageTable& pages, u32 number) {
  constexpr u32 kSectorEntries = 8;
  const u32 column = number / pages.sequences * kSectorEntries;
  if (column < static_cast<u32>(pages.columns)) {
    prefetch_integer(pages.entries, number % pages.sequences, column);
  }
}

}  // namespace sparsetile::attn
