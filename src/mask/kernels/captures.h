#pragma once

#include "device/types.h"

namespace sparsetile::mask {

// The arguments of a function stay within these, which lets most of its arithmetic be 32-bit.
inline constexpr i32 kMaxBatch = 1 << 24;
inline constexpr i32 kMaxHeads = 1 << 16;
/// The most queries or keys, and the largest magnitude of a `q_offset`.
inline constexpr i32 kMaxLength = 1 << 28;
/// How far past the lengths a kernel may call a function.
inline constexpr i32 kOverhang = 1024;

inline constexpr int kCaptureWords = 64;

/// What a function learns only when it runs: its numbers, and where and how long its tables are.
struct Captures {
  i64 word[kCaptureWords];
};

/// The captures of both functions of a call.
struct Tables {
  Captures mask;
  Captures score;
};

}  // namespace sparsetile::mask
