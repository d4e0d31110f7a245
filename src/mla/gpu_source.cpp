#include "mla/gpu_source.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "core/tensor.h"
#include "device/shared_layout.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"

namespace sparsetile::mla {
namespace {

device::Divisor page_size_of(const Source& source) {
  const pages::Layout* pages = source.pages();
  return device::Divisor::of(pages == nullptr ? 1 : std::max<std::int64_t>(pages->page_size, 1));
}

/// `row_reach` and `page_reach` are the bytes from the first row of a page to its last, and from
/// the first page to the last.
RowGrid grid_of(const Keys& keys, i64 row_reach, i64 page_reach) {
  constexpr i64 kMost = std::numeric_limits<u32>::max();
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(keys.data));
  const i64 offsets =
      address | keys.batch_stride | keys.group_stride | keys.row_stride | keys.page_gap;
  if (offsets % device::kPieceBytes != 0 || keys.column_stride != 2) return {};
  i64 unit = std::max<i64>(std::gcd(keys.row_stride, keys.page_gap), device::kPieceBytes);
  if (unit > kMost) unit = device::kPieceBytes;
  if ((std::abs(row_reach) + std::abs(page_reach)) / unit >= kMost) return {};
  const i64 lowest = std::min<i64>(row_reach, 0) + std::min<i64>(page_reach, 0);
  return {keys.data + lowest, static_cast<u32>(unit), static_cast<u32>(-lowest / unit),
          static_cast<u32>(keys.row_stride / unit), static_cast<u32>(keys.page_gap / unit)};
}

void describe(Keys& keys, const Tensor& tensor) {
  const device::View<4> view = gpu::make_view<4>(tensor);
  const int bytes = size_of(tensor.dtype);
  keys.data = static_cast<const u8*>(view.data);
  keys.batch_stride = view.strides[0] * bytes;
  keys.row_stride = view.strides[1] * bytes;
  keys.group_stride = view.strides[2] * bytes;
  keys.column_stride = view.strides[3] * bytes;
  keys.grid = grid_of(keys, (tensor.shape[1] - 1) * keys.row_stride, 0);
}

void describe(Keys& keys, const pages::Layout& pages) {
  const i64 page_size = keys.page_size.value;
  const auto gap = [&](i64 stride) {
    return pages.pages > 1 ? pages.page_stride - page_size * stride : 0;
  };
  keys.data = reinterpret_cast<const u8*>(pages.data);
  keys.row_stride = page_size > 1 ? pages.row_stride : 0;
  keys.page_gap = gap(keys.row_stride);
  keys.column_stride = pages.format == PageFormat::kPlain ? pages.column_stride : 2;
  keys.scales = keys.data + pages.scales_at;
  keys.scale_stride = pages.scale_stride;
  keys.scale_gap = gap(pages.scale_stride);
  keys.grid =
      grid_of(keys, (page_size - 1) * keys.row_stride, (pages.pages - 1) * pages.page_stride);
}

}  // namespace

Keys keys_of(const Source& source) {
  Keys keys{};
  keys.page_size = page_size_of(source);
  if (source.rows() == 0) {
    keys.grid.unit = device::kPieceBytes;  // No row is read, so the usual kernel serves.
  } else {
    std::visit([&](const auto& kv) { describe(keys, kv); }, source.kv);
  }
  return keys;
}

Picks picks_of(const Source& source) {
  const pages::Layout* pages = source.pages();
  return {.indices = gpu::make_view<4>(source.indices),
          .lengths = gpu::make_view<2>(source.lengths),
          .block_table = gpu::make_view<2>(source.block_table),
          .kv_lengths = gpu::make_view<1>(source.kv_lengths),
          .kv_stride = source.kv_stride,
          .page_size = page_size_of(source),
          .count = source.indices ? static_cast<i32>(source.picks()) : 0,
          .range = static_cast<i32>(source.rows()),
          .pages = pages != nullptr ? static_cast<i32>(pages->pages) : 0,
          .causal = source.causal};
}

void map_pages(const Source& source, AttentionParams& params) {
  constexpr std::int64_t kFewestBoxKeys = 16;
  const pages::Layout* pages = source.pages();
  if (source.indices || pages == nullptr || pages->format != PageFormat::kPlain ||
      pages->page_size % kFewestBoxKeys != 0) {
    return;
  }
  const Tensor tensor = pages->rows_as(pages->dtype);
  if (!gpu::fits_tensor_map(tensor)) return;
  params.box_keys = static_cast<i32>(std::gcd<std::int64_t>(pages->page_size, kTileKeys));
  params.pages = gpu::make_tensor_map(tensor, {1, 1, 1, params.box_keys, device::kSlabColumns},
                                      gpu::Swizzle::k128Bytes);
}

}  // namespace sparsetile::mla
