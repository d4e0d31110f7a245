#include "gpu/memory.h"

#include <utility>

#include "gpu/cuda/cards.h"

namespace sparsetile::gpu {

Buffer::Buffer(int device, std::size_t bytes) : bytes_(bytes), device_(device) {
  const DeviceScope scope(device);
  if (bytes == 0) {
    return;
  }
  if (const int status = driver().allocate.status(&data_, bytes); status != 0) {
    fail<DeviceError>("cuda", "allocating {} bytes on cuda:{} failed with {}", bytes, device,
                      describe_status(driver().library, status));
  }
}

Buffer::~Buffer() { release(device_, &Driver::free, data_); }

Buffer::Buffer(Buffer&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      bytes_(std::exchange(other.bytes_, 0)),
      device_(other.device_) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(bytes_, taken.bytes_);
  std::swap(device_, taken.device_);
  return *this;
}

void copy_to_device(int device, void* target, const void* source, std::size_t bytes, void* stream) {
  const DeviceScope scope(device);
  if (bytes > 0) {
    driver().upload(target, source, bytes, stream);
  }
  driver().synchronize_stream(stream);
}

void copy_to_host(int device, void* target, const void* source, std::size_t bytes, void* stream) {
  const DeviceScope scope(device);
  if (bytes > 0) {
    driver().download(target, source, bytes, stream);
  }
  driver().synchronize_stream(stream);
}

void fill_bytes(int device, void* target, unsigned char value, std::size_t bytes, void* stream) {
  const DeviceScope scope(device);
  if (bytes > 0) {
    driver().set_bytes(target, value, bytes, stream);
  }
}

void synchronize(int device, void* stream) {
  const DeviceScope scope(device);
  driver().synchronize_stream(stream);
}

}  // namespace sparsetile::gpu
