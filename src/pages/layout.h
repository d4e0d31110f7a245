#pragma once

#include <cstdint>
#include <string_view>

#include "core/checks.h"
#include "sparsetile/pages.h"

namespace sparsetile::pages {

/// Checked pages. Token `t` of page `p` starts at `data + p * page_stride + t * row_stride`, and
/// its scales, if any, at `data + p * page_stride + scales_at + t * scale_stride`, all in bytes.
/// Nothing is promised of their alignment, beyond that of a plain page's type.
struct Layout {
  std::byte* data = nullptr;
  Device device;
  PageFormat format = PageFormat::kPlain;
  /// The type that rows are read as: bfloat16 for the FP8 formats.
  DType dtype = DType::kBFloat16;
  std::int64_t pages = 0;
  std::int64_t page_size = 0;
  /// D
  std::int64_t width = 0;
  std::int64_t page_stride = 0;
  std::int64_t row_stride = 0;
  /// Between the numbers of a plain row. The bytes of an FP8 row are contiguous.
  std::int64_t column_stride = 0;
  std::int64_t scales_at = 0;
  std::int64_t scale_stride = 0;

  std::int64_t slots() const { return pages * page_size; }
};

/// Throws InvalidArgument, naming the operation of `check` and the argument, unless `pages` is sound.
Layout describe(const Checks& check, std::string_view name, const Pages& pages);

}  // namespace sparsetile::pages
