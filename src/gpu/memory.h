#pragma once

#include <cstddef>

namespace sparsetile::gpu {

/// Device memory for programs and tests. Operations never allocate.
class Buffer {
 public:
  Buffer() = default;
  Buffer(int device, std::size_t bytes);
  ~Buffer();
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;

  void* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  int device_ = 0;
};

// Both copies come after the stream's earlier work, and have ended when they return.
void copy_to_device(int device, void* target, const void* source, std::size_t bytes,
                    void* stream = nullptr);
void copy_to_host(int device, void* target, const void* source, std::size_t bytes,
                  void* stream = nullptr);

/// Queues the setting of `bytes` bytes to `value`.
void fill_bytes(int device, void* target, unsigned char value, std::size_t bytes,
                void* stream = nullptr);

/// Waits for the stream, and throws DeviceError if its work failed.
void synchronize(int device, void* stream = nullptr);

}  // namespace sparsetile::gpu
