#pragma once

// What the card that a kernel is planned for can do. The runtime defines ST_ARCH. Under
// SPARSETILE_ARCH it names another card than the one that the kernel is compiled for, so nothing
// may ask __CUDA_ARCH__.

namespace sparsetile::device {

/// The compute capability, times ten.
inline constexpr int kArch = ST_ARCH;

/// Conversions and products of e4m3 numbers.
inline constexpr bool kHasFp8 = kArch >= 89;
/// elect, stmatrix, mbarriers that sleep and count bytes, bulk copies and their proxy fence,
/// early starts, and bfloat16 multiplication.
inline constexpr bool kHasSm90Instructions = kArch >= 90;
/// wgmma, tensor copies and setmaxnreg.
inline constexpr bool kIsHopper = kArch == 90;

// A primitive that some cards lack is a template on one of these facts, and asserts it. A use for
// such a card then fails to compile, while a discarded branch does not.

}  // namespace sparsetile::device
