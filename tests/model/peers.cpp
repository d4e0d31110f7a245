// The model has one card, whose work is done by the time it is queued.

#include "gpu/peers.h"

#include <chrono>
#include <cstdlib>

#include "device/types.h"
#include "gpu/launch.h"

namespace sparsetile {

namespace model {
[[gnu::visibility("default")]] u64 nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}
}  // namespace model

namespace gpu {

void enable_peer_access(int /*device*/, int peer) { device_facts(peer); }

HostBuffer::HostBuffer(int device, std::size_t bytes)
    : device_(device), data_(std::calloc(bytes, 1)) {}
HostBuffer::~HostBuffer() { std::free(data_); }

Event::Event(int device) : device_(device) {}
Event::~Event() { handle_ = nullptr; }
void Event::record(void* /*stream*/) {}
void Event::precede(void* /*stream*/) const {}
void Event::synchronize() const {}

}  // namespace gpu
}  // namespace sparsetile
