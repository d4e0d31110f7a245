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

/// `key` lies within the table, as every clamped length does.
ST_DEVICE KeyPlace find_in_pages(const PageTable& pages, int sequence, int key) {
  const u32 column = pages.size.divide(key);
  return {page_at(pages, sequence, column), static_cast<int>(key - column * pages.size.value)};
}

/// Asks L2 for the entries of the keys from `key` up to `end`.
ST_DEVICE void prefetch_entries(const PageTable& pages, int sequence, int key, int end) {
  constexpr u32 kLineEntries = 16;
  const int words = pages.entries.type == device::Scalar::kInt64 ? 2 : 1;
  ST_NO_UNROLL
  for (u32 column = pages.size.divide(key); column <= pages.size.divide(end - 1);
       column += kLineEntries) {
    ptx::prefetch(static_cast<const i32*>(pages.entries.data) +
                  device::offset_of(pages.entries, sequence, column) * words);
  }
}

}  // namespace sparsetile::attn
