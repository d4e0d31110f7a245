#include "moe/cpu_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/half.h"
#include "core/quantise.h"
#include "core/tensor.h"

namespace sparsetile::moe {
namespace {

/// The elements along a tensor's last dimension.
struct Line {
  std::byte* start;
  i64 count;
  i64 step;
  i64 element_bytes;

  /// Rows count through all the other dimensions.
  Line(const Tensor& tensor, i64 row)
      : start(static_cast<std::byte*>(tensor.data) +
              offset_of(leading(tensor.shape), tensor.strides, row) * size_of(tensor.dtype)),
        count(tensor.shape.back()),
        step(tensor.strides.back()),
        element_bytes(size_of(tensor.dtype)) {}

  void read(std::byte* packed) const { copy(packed, 1, start, step); }
  void write(const std::byte* packed) const { copy(start, step, packed, 1); }

  void copy(std::byte* to, i64 to_step, const std::byte* from, i64 from_step) const {
    if (step == 1) {
      std::memcpy(to, from, count * element_bytes);
      return;
    }
    for (i64 i = 0; i < count; ++i) {
      std::memcpy(to + i * to_step * element_bytes, from + i * from_step * element_bytes,
                  element_bytes);
    }
  }
};

void quantise_token(const Tensor& x, i64 token, std::byte* codes, std::byte* scales) {
  const Line line(x, token);
  std::array<float, kScaleColumns> values{};
  for (i64 first = 0; first < line.count; first += kScaleColumns, scales += sizeof(u32)) {
    const auto count = static_cast<int>(std::min<i64>(kScaleColumns, line.count - first));
    for (int i = 0; i < count; ++i) {
      values[i] = load_float(line.start, x.dtype, (first + i) * line.step);
    }
    const u32 bits = quantise_group(values.data(), count, codes + first) << 23;
    std::memcpy(scales, &bits, sizeof bits);
  }
}

}  // namespace

void pack_token(const DispatchCall& call, const WireRow& format, i64 token, std::byte* wire) {
  const Tokens& tokens = call.tokens;
  std::byte* const words = wire + format.words_at();
  if (call.cargo == Cargo::kFp8 && !tokens.scales) {
    quantise_token(tokens.x, token, wire, words);
  } else {
    Line(tokens.x, token).read(wire);
  }
  if (tokens.scales) Line(*tokens.scales, token).read(words);
  if (tokens.tags) Line(*tokens.tags, token).read(words + format.scales * sizeof(u32));
}

void unpack_token(const std::byte* wire, const WireRow& format, const Dispatched& got, i64 row) {
  const std::byte* const words = wire + format.words_at();
  Line(got.rows, row).write(wire);
  if (got.scales) Line(*got.scales, row).write(words);
  if (got.tags) Line(*got.tags, row).write(words + format.scales * sizeof(u32));
}

}  // namespace sparsetile::moe
