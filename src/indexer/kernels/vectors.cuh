#pragma once

// Reads queries and keys of any layout, 16 bytes at a time.

#include "device/ptx/thread.cuh"
#include "indexer/kernels/params.h"

namespace sparsetile::indexer {

/// Bytes `first` to `first + 16` of the vector at `offset`; zeros past its end, or if it is absent.
template <int kAccess, int kNumberBytes>
ST_DEVICE device::Words4 load_piece(const Vectors& vectors, i64 offset, int first, bool present) {
  device::Words4 piece{};
  const int bytes = present ? vectors.bytes - first : 0;
  if constexpr (kAccess == 16) {
    if (bytes > 0) piece = *reinterpret_cast<const device::Words4*>(vectors.data + offset + first);
  } else {
    u64 low = 0;
    u64 high = 0;
    ST_NO_UNROLL
    for (int byte = 0; byte < device::kPieceBytes && byte < bytes; ++byte) {
      const int number = (first + byte) / kNumberBytes;
      const u64 value = vectors.data[offset + number * vectors.strides[3] + byte % kNumberBytes];
      low |= byte < 8 ? value << 8 * byte : 0;
      high |= byte < 8 ? 0 : value << 8 * (byte - 8);
    }
    piece = {{static_cast<u32>(low), static_cast<u32>(low >> 32), static_cast<u32>(high),
              static_cast<u32>(high >> 32)}};
  }
  return piece;
}

}  // namespace sparsetile::indexer
