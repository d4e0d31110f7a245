#include "pages/layout.h"

namespace sparsetile {
namespace pages {
namespace {

constexpr std::int64_t kMaxPageSize = std::int64_t{1} << 30;

void check_format(const Checks& check, std::string_view name, PageFormat format) {
  if (format > PageFormat::kFp8Index) {
    check.fail("{} has format code {}, expected a PageFormat", name, static_cast<int>(format));
  }
}

void check_page_size(const Checks& check, std::string_view name, std::int64_t page_size) {
  constexpr auto kMessage = "{} has page size {}, expected from 1 to {}";
  if (page_size < 1) check.fail(kMessage, name, page_size, kMaxPageSize);
  if (page_size > kMaxPageSize) check.fail<Unsupported>(kMessage, name, page_size, kMaxPageSize);
}

/// Whether the shape is [num_pages, page_size, width], with or without a unit axis before the last.
bool has_token_axis(const Tensor& data) {
  return data.rank() == 3 || (data.rank() == 4 && data.shape[2] == 1);
}

/// In bytes. The stride of an axis that is never stepped along may hold anything.
std::int64_t byte_stride(const Tensor& data, int axis, std::int64_t if_unused) {
  const bool used = data.shape[axis] > 1 && element_count(data.shape) > 0;
  return used ? data.strides[axis] * size_of(data.dtype) : if_unused;
}

void add_plain_rows(const Checks& check, const Argument& data, Layout& layout) {
  check.floating(data);
  layout.dtype = data->dtype;
  layout.width = data->shape.back();
  layout.row_stride = byte_stride(*data.tensor, 1, 0);
  layout.column_stride = byte_stride(*data.tensor, data->rank() - 1, size_of(data->dtype));
}

void add_fp8_rows(const Checks& check, const Argument& data, Layout& layout) {
  const Fp8Format format = fp8_format(layout.format);
  const std::string_view format_name = name_of(layout.format);
  if (size_of(data->dtype) != 1) {
    check.fail("{} is {}, expected uint8 or float8_e4m3fn for {} pages", data.name,
               to_string(data->dtype), format_name);
  }
  const std::int64_t bytes = layout.page_size * format.token_bytes();
  if (data->rank() == 2 && data->shape[1] < bytes) {
    check.fail("{} has shape {}, expected at least {} bytes for each {} page of {} tokens",
               data.name, to_string(data->shape), bytes, format_name, layout.page_size);
  }
  if (data->rank() > 2 && data->shape.back() != format.token_bytes()) {
    check.fail("{} has shape {}, expected {} bytes a token for {} pages", data.name,
               to_string(data->shape), format.token_bytes(), format_name);
  }
  const std::int64_t token_stride =
      data->rank() == 2 ? format.token_bytes() : byte_stride(*data.tensor, 1, format.token_bytes());
  const bool scales_in_rows = format.trailer_bytes == 0;
  if (byte_stride(*data.tensor, data->rank() - 1, 1) != 1 ||
      (!scales_in_rows && token_stride != format.token_bytes())) {
    check.fail("{} has strides {}, expected the bytes of each {} page to be contiguous", data.name,
               to_string(data->strides), format_name);
  }
  layout.width = format.width;
  layout.column_stride = 1;
  layout.row_stride = scales_in_rows ? token_stride : format.row_bytes;
  layout.scales_at = scales_in_rows ? format.quantised : layout.page_size * format.row_bytes;
  layout.scale_stride = scales_in_rows ? token_stride : format.trailer_bytes;
}

}  // namespace

Tensor Layout::rows_as(DType type) const {
  const int bytes = size_of(type);
  return {data,
          type,
          {1, 1, pages, page_size, width},
          {0, 0, page_stride / bytes, row_stride / bytes, column_stride / bytes},
          device};
}

std::string_view name_of(PageFormat format) {
  switch (format) {
    case PageFormat::kPlain:
      return "plain";
    case PageFormat::kFp8V32:
      return "fp8_v32";
    case PageFormat::kFp8V4:
      return "fp8_v4";
    case PageFormat::kFp8Index:
      return "fp8_index";
  }
  return "an unknown format";
}

Layout describe(const Checks& check, std::string_view name, const Pages& pages) {
  const Tensor& data = pages.data;
  const Argument argument{name, &data};
  check_format(check, name, pages.format);
  check.view(argument, argument);
  const bool plain = pages.format == PageFormat::kPlain;
  if (!has_token_axis(data) && (plain || data.rank() != 2)) {
    check.fail("{} has shape {}, expected {} or [num_pages, page_size, 1, width] for {} pages",
               name, to_string(data.shape),
               plain ? "[num_pages, page_size, D]" : "[num_pages, bytes]", name_of(pages.format));
  }
  const std::int64_t page_size = has_token_axis(data) ? data.shape[1] : pages.page_size;
  if (pages.page_size != 0 && pages.page_size != page_size) {
    check.fail("{} has page size {}, expected {} as in its shape {}", name, pages.page_size,
               page_size, to_string(data.shape));
  }
  if (page_size == 0 && !has_token_axis(data)) {
    check.fail("{} has no page size, expected one to be given, as its shape {} does not tell", name,
               to_string(data.shape));
  }
  check_page_size(check, name, page_size);
  Layout layout{.data = static_cast<std::byte*>(data.data),
                .device = data.device,
                .format = pages.format,
                .pages = data.shape[0],
                .page_size = page_size,
                .page_stride = byte_stride(data, 0, 0)};
  (plain ? add_plain_rows : add_fp8_rows)(check, argument, layout);
  return layout;
}

}  // namespace pages

std::int64_t page_bytes(PageFormat format, std::int64_t page_size) {
  constexpr Checks kCheck("page_bytes");
  pages::check_format(kCheck, "the page", format);
  if (format == PageFormat::kPlain) {
    kCheck.fail(
        "the format is plain, expected an FP8 one: a plain page's size depends on its rows");
  }
  pages::check_page_size(kCheck, "the page", page_size);
  return page_size * pages::fp8_format(format).token_bytes();
}

}  // namespace sparsetile
