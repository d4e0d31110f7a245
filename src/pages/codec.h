#pragma once

// One token of FP8 pages, on the CPU. Its row and scales need no alignment.

#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "pages/kernels/formats.h"

namespace sparsetile::pages {

/// Gives `format.width` bfloat16.
void decode_row(const cpu::Kernels& kernels, const Fp8Format& format, const std::byte* row,
                const std::byte* scales, std::uint16_t* to);

void encode_row(const Fp8Format& format, const float* values, std::byte* row, std::byte* scales);

}  // namespace sparsetile::pages
