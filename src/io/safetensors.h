#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "io/stored_tensor.h"

namespace sparsetile::io {

/// Reads and checks the header: the tensors' data must tile the rest of the file.
std::vector<StoredTensor> read_safetensors_header(const std::shared_ptr<const InputFile>& file);

struct TensorToWrite {
  std::string name;
  DType dtype = DType::kFloat32;
  Dims shape;
  /// Row-major.
  std::vector<std::byte> data;
};

/// Replaces the file, or leaves it as it was.
void write_safetensors(const std::string& path, const std::vector<TensorToWrite>& tensors,
                       const std::map<std::string, std::string>& metadata);

}  // namespace sparsetile::io
