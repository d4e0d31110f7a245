#pragma once

#include "device/view.h"
#include "layout/kernels/rows.h"
#include "pages/kernels/formats.h"

namespace sparsetile::pages {

/// Moves rows to or from their slots. The members that describe the pages are Layout's.
struct TransferParams {
  layout::RowSpace space;
  layout::RowView slots;
  layout::RowView rows;
  device::Scalar slot_type;
  device::Scalar row_type;

  u8* data;
  i64 slot_count;
  i64 page_size;
  i64 page_stride;
  i64 row_stride;
  i64 column_stride;
  i64 scales_at;
  i64 scale_stride;
  /// All zeros for plain pages.
  Fp8Format format;
  /// Every token is contiguous and starts on a 16-byte boundary.
  bool aligned;
};

}  // namespace sparsetile::pages
