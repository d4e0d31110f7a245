#pragma once

// Between the caller's tensors and rows on their way, on the CPU.

#include <cstddef>

#include "moe/engine.h"

namespace sparsetile::moe {

/// Quantises if the call asks for it.
void pack_token(const DispatchCall& call, const WireRow& format, i64 token, std::byte* wire);

void unpack_token(const std::byte* wire, const WireRow& format, const Dispatched& got, i64 row);

}  // namespace sparsetile::moe
