#include "pages/codec.h"

#include <cmath>
#include <cstring>

#include "core/fp8.h"
#include "core/half.h"
#include "core/quantise.h"

namespace sparsetile::pages {
namespace {

float load_scale(const Fp8Format& format, const std::byte* scales, int group) {
  if (format.scale_bytes == 1) return ue8m0_to_float(static_cast<std::uint8_t>(scales[group]));
  float scale = 0;
  std::memcpy(&scale, scales + group * sizeof scale, sizeof scale);
  return scale;
}

void store_scale(const Fp8Format& format, std::byte* scales, int group, std::uint32_t exponent) {
  if (format.scale_bytes == 1) {
    scales[group] = static_cast<std::byte>(exponent);
    return;
  }
  const std::uint32_t bits = exponent << 23;
  std::memcpy(scales + group * sizeof bits, &bits, sizeof bits);
}

}  // namespace

void decode_row(const cpu::Kernels& kernels, const Fp8Format& format, const std::byte* row,
                const std::byte* scales, std::uint16_t* to) {
  for (int group = 0; group < format.groups(); ++group) {
    const int first = group * format.group;
    kernels.dequantise(reinterpret_cast<const std::uint8_t*>(row) + first,
                       load_scale(format, scales, group), format.group, to + first);
  }
  std::memcpy(to + format.quantised, row + format.tail_at(), format.row_bytes - format.tail_at());
}

void encode_row(const Fp8Format& format, const float* values, std::byte* row, std::byte* scales) {
  for (int group = 0; group < format.groups(); ++group) {
    const int first = group * format.group;
    store_scale(format, scales, group, quantise_group(values + first, format.group, row + first));
  }
  std::byte* tail = row + format.tail_at();
  for (int i = format.quantised; i < format.width; ++i, tail += sizeof(std::uint16_t)) {
    // The GPU's conversion gives this NaN for all.
    const std::uint16_t bits = std::isnan(values[i]) ? 0x7FFF : float_to_bfloat16(values[i]);
    std::memcpy(tail, &bits, sizeof bits);
  }
}

}  // namespace sparsetile::pages
