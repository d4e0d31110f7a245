#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "gpu/memory.h"
#include "support/array.h"
#include "support/stream.h"

namespace sparsetile::test {

/// Poisoned scratch memory on the GPU, aligned to 16 bytes and no more, with a guard after it.
class GuardedWorkspace {
 public:
  explicit GuardedWorkspace(std::size_t bytes) {
    if (bytes == 0) return;
    buffer_ = gpu::Buffer(0, kAlignment + bytes + kGuardBytes);
    gpu::fill_bytes(0, buffer_.data(), kPoison, buffer_.bytes(), thread_stream);
    context_ = {thread_stream, static_cast<char*>(buffer_.data()) + kAlignment, bytes};
  }

  const Context& context() const { return context_; }

  bool is_intact() const {
    if (context_.workspace_bytes == 0) return true;
    std::vector<unsigned char> guard(kGuardBytes);
    gpu::copy_to_host(0, guard.data(),
                      static_cast<char*>(context_.workspace) + context_.workspace_bytes,
                      kGuardBytes, thread_stream);
    return std::ranges::count(guard, kPoison) == std::ssize(guard);
  }

 private:
  static constexpr std::size_t kAlignment = 16;
  static constexpr std::size_t kGuardBytes = 256;

  gpu::Buffer buffer_;
  Context context_{thread_stream};
};

}  // namespace sparsetile::test
