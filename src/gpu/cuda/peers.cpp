#include "gpu/peers.h"

#include <cstring>

#include "gpu/cuda/cards.h"

namespace sparsetile::gpu {

void enable_peer_access(int device, int peer) {
  constexpr int kAlreadyEnabled = 704;
  if (device == peer) return;
  void* context = nullptr;
  {
    const DeviceScope scope(peer);
    driver().current_context(&context);
  }
  const DeviceScope scope(device);
  const int status = driver().enable_peer_access.status(context, 0);
  if (status != 0 && status != kAlreadyEnabled) {
    fail<Unsupported>("cuda", "cuda:{} cannot reach the memory of cuda:{}: {}", device, peer,
                      describe_status(driver().library, status));
  }
}

HostBuffer::HostBuffer(int device, std::size_t bytes) : device_(device) {
  constexpr unsigned kPortableAndMapped = 3;
  const DeviceScope scope(device);
  driver().allocate_host(&data_, bytes, kPortableAndMapped);
  std::memset(data_, 0, bytes);
}

HostBuffer::~HostBuffer() { release(device_, &Driver::free_host, data_); }

Event::Event(int device) : device_(device) {
  constexpr unsigned kUntimed = 2;
  const DeviceScope scope(device);
  driver().create_event(&handle_, kUntimed);
}

Event::~Event() { release(device_, &Driver::destroy_event, handle_); }

void Event::record(void* stream) { driver().record_event(handle_, stream); }
void Event::precede(void* stream) const { driver().wait_for_event(stream, handle_, 0); }
void Event::synchronize() const { driver().synchronize_event(handle_); }

}  // namespace sparsetile::gpu
