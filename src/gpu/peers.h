#pragma once

// What kernels need to work with other cards, other streams and the host.

#include <cstddef>

namespace sparsetile::gpu {

/// Lets kernels on `device` reach the memory of `peer`. Throws Unsupported if they cannot.
void enable_peer_access(int device, int peer);

/// Pinned host memory, at first zeros, that running kernels can write at the same address.
class HostBuffer {
 public:
  HostBuffer(int device, std::size_t bytes);
  ~HostBuffer();
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;

  void* data() const { return data_; }

 private:
  int device_;
  void* data_ = nullptr;
};

/// A place in a stream's work. Before the first `record` there is nothing to wait for. The calls
/// need a DeviceScope.
class Event {
 public:
  explicit Event(int device);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(void* stream);
  /// What the stream is given from now on comes after the place.
  void precede(void* stream) const;
  void synchronize() const;

 private:
  int device_;
  void* handle_ = nullptr;
};

}  // namespace sparsetile::gpu
