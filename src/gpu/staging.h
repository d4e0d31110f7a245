#pragma once

#include <cstddef>
#include <memory>

namespace sparsetile::gpu {

/// Pinned host memory in which the host leaves messages for kernels to read. A message's place is
/// not used again until the stream has passed it, so the host may run ahead of the card.
class Staging {
 public:
  explicit Staging(int device);
  /// Waits for the messages that are still unread.
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Room for the next message, on a 256-byte boundary, at an address that kernels can use too. It
  /// waits only if tens of megabytes are unread. Needs a DeviceScope, as `send` does.
  void* reserve(std::size_t bytes);

  /// Follows the launches that read the reserved message.
  void send(void* stream);

 private:
  class Ring;
  std::unique_ptr<Ring> ring_;
};

/// Whether what is queued on the stream goes into a graph. Needs a DeviceScope.
bool is_capturing(void* stream);

}  // namespace sparsetile::gpu
