#pragma once

#include <cstddef>

#include "attention/problem.h"
#include "gpu/launch.h"

namespace sparsetile::attn {

/// Inputs that the copy engine cannot address load several times more slowly. Where each key meets
/// many queries, they are first copied to the workspace, with padded rows.
class PaddedInputs {
 public:
  PaddedInputs(const Problem& problem, const gpu::DeviceFacts& facts);

  /// A multiple of 16, and 0 if nothing is copied.
  std::size_t bytes() const { return q_bytes_ + k_bytes_ + v_bytes_; }

  /// Queues the copies into `memory`, and points the problem at them. Needs a DeviceScope.
  void place(Problem& problem, void* memory, void* stream) const;

 private:
  std::size_t q_bytes_ = 0;
  std::size_t k_bytes_ = 0;
  std::size_t v_bytes_ = 0;
};

}  // namespace sparsetile::attn
