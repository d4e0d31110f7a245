#pragma once

// The FP8 page formats, for host and kernels. A row is `quantised` e4m3 numbers in groups that
// share a scale; the rest of its `width` numbers are bfloat16, and end the row.

namespace sparsetile::pages {

struct Fp8Format {
  int width;
  int quantised;
  int group;
  /// 4 for float32, 1 for ue8m0.
  int scale_bytes;
  int row_bytes;
  /// What a token has after all the page's rows. With 0, its scales follow its e4m3 numbers.
  int trailer_bytes;

  constexpr int groups() const { return quantised / group; }
  constexpr int token_bytes() const { return row_bytes + trailer_bytes; }
  /// Where in a row the bfloat16 numbers start.
  constexpr int tail_at() const { return row_bytes - 2 * (width - quantised); }
};

inline constexpr Fp8Format kFp8V32{576, 512, 128, 4, 656, 0};
inline constexpr Fp8Format kFp8V4{512, 448, 64, 1, 576, 8};
inline constexpr Fp8Format kFp8Index{128, 128, 128, 4, 128, 4};

}  // namespace sparsetile::pages
