#pragma once

// Shared by host and kernels. NVRTC has no standard headers, so this file includes none.

namespace sparsetile {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

namespace device {

/// The 16-bit floating types. Kernels move them as bits, two to a register.
enum class Half : u8 { kBFloat16, kFloat16 };

struct alignas(16) Words4 {
  u32 word[4];
};

}  // namespace device
}  // namespace sparsetile
