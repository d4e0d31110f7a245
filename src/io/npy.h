#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "io/stored_tensor.h"

namespace sparsetile::io {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Reads and checks the header of an npy file of version 1, 2 or 3 that starts with kNpyMagic.
/// Two-byte voids are taken as bfloat16, which NumPy saves that way.
StoredTensor read_npy_header(const std::shared_ptr<const InputFile>& file, std::string name);

}  // namespace sparsetile::io
