#pragma once

#include <cstdint>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

/// How a page of `n` tokens is laid out. In the FP8 formats a value is `e4m3 * scale`.
enum class PageFormat : std::uint8_t {
  /// `n` rows of a floating type.
  kPlain,
  /// D 576: `n` rows of 656 bytes, each 512 e4m3, 4 float32 scales (one per 128), 64 bfloat16.
  kFp8V32,
  /// D 512: `n` rows of 576 bytes (448 e4m3, 64 bfloat16), then 8 bytes a token: 7 ue8m0 scales
  /// (one per 64) and 1 unused.
  kFp8V4,
  /// D 128: `n` rows of 128 e4m3, then `n` float32 scales.
  kFp8Index,
};

/// A view of a paged cache. Slot `page * page_size + offset` holds one token.
struct Pages {
  /// Plain: `[num_pages, page_size, D]`. FP8: bytes, `[num_pages, at least page_bytes]`. Either may
  /// also come as `[num_pages, page_size, width]` or `[num_pages, page_size, 1, width]`.
  Tensor data;
  PageFormat format = PageFormat::kPlain;
  /// Tokens in a page; 0 takes it from `data`, where its shape tells.
  std::int64_t page_size = 0;
};

/// The bytes that a page of an FP8 format takes, without padding.
SPARSETILE_API std::int64_t page_bytes(PageFormat format, std::int64_t page_size);

/// Stores `rows [..., D]` at `slots [...]`, skipping slots out of range. Plain pages take rows of
/// their own type. FP8 pages take any floating type, and quantise each group of numbers with the
/// scale `2 ** ceil(log2(max(amax / 448, 1e-4)))`. A slot that is named twice with different rows
/// is left with unspecified contents. Needs no workspace.
SPARSETILE_API void write_pages(const Pages& pages, const Tensor& slots, const Tensor& rows,
                                const Context& context = {});

/// Loads the tokens at `slots [...]` into `rows [..., D]`: bfloat16 from FP8 pages, else the stored
/// type. A slot out of range gives zeros. Needs no workspace.
SPARSETILE_API void read_pages(const Pages& pages, const Tensor& slots, const Tensor& rows,
                               const Context& context = {});

/// Checks the inputs and gives the shape of `rows`.
SPARSETILE_API Dims read_pages_out_shape(const Pages& pages, const Tensor& slots);

}  // namespace sparsetile
