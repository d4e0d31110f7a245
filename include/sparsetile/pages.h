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
  /// also come as `[num_pages, page_size, 1, width]`.
  Tensor data;
  PageFormat format = PageFormat::kPlain;
  /// Tokens in a page; 0 takes it from `data`, where its shape tells.
  std::int64_t page_size = 0;
};

}  // namespace sparsetile
