#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/checks.h"
#include "core/tensor.h"
#include "pages/kernels/formats.h"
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

  std::byte* row(std::int64_t slot) const {
    return data + slot / page_size * page_stride + slot % page_size * row_stride;
  }
  std::byte* scales(std::int64_t slot) const {
    return data + slot / page_size * page_stride + scales_at + slot % page_size * scale_stride;
  }

  /// The rows as `[1, 1, pages, page_size, D]` numbers of `type`, for a tensor map.
  Tensor rows_as(DType type) const;
};

/// Throws InvalidArgument, naming the operation of `check` and the argument, unless `pages` is
/// sound. Like `Checks::view` it does not look at the address: `pages.data` still goes through
/// `Checks::view` for its device, and through `Checks::memory`.
Layout describe(const Checks& check, std::string_view name, const Pages& pages);

/// `format` is not plain.
constexpr Fp8Format fp8_format(PageFormat format) {
  if (format == PageFormat::kFp8V32) return kFp8V32;
  return format == PageFormat::kFp8V4 ? kFp8V4 : kFp8Index;
}

/// "plain", "fp8_v32", "fp8_v4" or "fp8_index".
std::string_view name_of(PageFormat format);

/// The slot of position `position` of a sequence, or -1 if it or its table entry is out of range.
/// `table` is `[sequences, P]`, in host memory.
inline std::int64_t slot_of(const Layout& layout, const Tensor& table, std::int64_t sequence,
                            std::int64_t position) {
  const std::int64_t column = position / layout.page_size;
  if (position < 0 || column >= table.shape[1]) return -1;
  const std::int64_t page = integer_at(table, sequence, column);
  if (page < 0 || page >= layout.pages) return -1;
  return page * layout.page_size + position % layout.page_size;
}

}  // namespace sparsetile::pages
