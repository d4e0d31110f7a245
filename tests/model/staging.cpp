// A launch has ended when it returns, so one message at a time is enough.

#include "gpu/staging.h"

#include "gpu/memory.h"

namespace sparsetile::gpu {

class Staging::Ring {
 public:
  int device;
  Buffer message;
};

Staging::Staging(int device) : ring_(new Ring{device, {}}) {}
Staging::~Staging() = default;

void* Staging::reserve(std::size_t bytes) {
  ring_->message = Buffer(ring_->device, bytes);
  return ring_->message.data();
}

void Staging::send(void* /*stream*/) { ring_->message = {}; }

bool is_capturing(void* /*stream*/) { return false; }

}  // namespace sparsetile::gpu
