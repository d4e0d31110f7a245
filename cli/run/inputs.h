#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/stored_tensor.h"

namespace sparsetile::cli {

/// The tensors that a command's INPUT arguments hold, by name. Only headers are read here.
class Inputs {
 public:
  /// `names` are the operation's arguments. Each may be given once; a safetensors file may hold
  /// others too.
  Inputs(const std::vector<std::string>& arguments, const std::vector<std::string>& names);

  bool has(const std::string& name) const { return tensors_.contains(name); }
  /// Throws when the tensor is missing.
  const io::StoredTensor& get(const std::string& name) const;

  /// The names of the tensors other than `used`, shortened for a message.
  std::string names_except(const std::vector<std::string>& used) const;

 private:
  std::map<std::string, io::StoredTensor> tensors_;
};

}  // namespace sparsetile::cli
