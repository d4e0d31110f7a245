#pragma once

// Strided tensors of 16-bit elements as rows, for kernels that treat each row on its own. Shared by
// host and kernels.

#include "device/types.h"

namespace sparsetile::layout {

inline constexpr int kMaxRowAxes = 7;
inline constexpr int kRowThreads = 256;
/// The elements in one 16-byte access.
inline constexpr int kChunkElements = 8;

struct RowSpace {
  i64 rows;
  i64 width;
  /// The axes that number the rows, innermost first, then 1s.
  i64 extents[kMaxRowAxes];
  int axes;
  /// A row belongs to `1 << lanes_log2` neighbouring lanes of one warp.
  int lanes_log2;
  /// Every row of every view is contiguous and made of whole, aligned chunks.
  bool chunked;
};

/// Strides count elements. Those past the space's axes are 0.
struct RowView {
  void* data;
  i64 strides[kMaxRowAxes];
  i64 column_stride;
};

struct CopyParams {
  RowSpace space;
  RowView source;
  RowView target;
};

}  // namespace sparsetile::layout
