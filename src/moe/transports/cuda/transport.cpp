// Processes with a card each: a node's ranks map one another's windows by CUDA IPC, and NCCL joins
// the nodes.

#include "moe/transport.h"

#include <set>

#include "core/arithmetic.h"
#include "gpu/cuda/cards.h"
#include "gpu/memory.h"
#include "moe/collective.h"
#include "moe/group.h"
#include "moe/transports/cuda/network.h"

namespace sparsetile::moe {
namespace {

/// A handle shares the whole page of a smaller allocation, whatever else lies there.
constexpr std::size_t kDevicePageBytes = std::size_t{2} << 20;

struct Unmap {
  int device = 0;
  void operator()(std::byte* window) const {
    gpu::release(device, &gpu::Driver::close_memory_handle, window);
  }
};
using MappedWindow = std::unique_ptr<std::byte, Unmap>;

MappedWindow map_window(const gpu::MemoryHandle& handle, int device, int owner) {
  constexpr unsigned kEnablePeerAccess = 1;
  const gpu::DeviceScope scope(device);
  void* window = nullptr;
  const int status = gpu::driver().open_memory_handle.status(&window, handle, kEnablePeerAccess);
  if (status != 0) {
    fail<DeviceError>("join",
                      "cuda:{} cannot map the memory of rank {}: {}. The ranks of a node are "
                      "processes of one host whose cards reach each other; give others different "
                      "`nodes`",
                      device, owner, gpu::describe_status(gpu::driver().library, status));
  }
  return {static_cast<std::byte*>(window), {device}};
}

/// The rank's forwarders on other nodes, and the ranks there that it forwards for.
std::vector<int> peers_across_nodes(const Group& group, int rank) {
  std::set<int> peers(group.lanes(rank).begin(), group.lanes(rank).end());
  for (int node = 0; node < group.nodes(); ++node) peers.insert(group.forwarder(rank, node));
  peers.erase(rank);
  return {peers.begin(), peers.end()};
}

class CudaTransport : public Transport {
 public:
  CudaTransport(const Communicator& communicator, const Group& group, std::size_t window_bytes)
      : windows_(communicator.ranks) {
    const int rank = communicator.rank;
    const int device = group.options().device.index;
    const std::vector<int>& neighbours = group.members(group.node_of(rank));
    gpu::MemoryHandle handle;
    together<DeviceError>(communicator, [&] {
      own_ = gpu::Buffer(device, round_up(window_bytes, kDevicePageBytes));
      gpu::fill_bytes(device, own_.data(), 0, own_.bytes());
      gpu::synchronize(device);
      const gpu::DeviceScope scope(device);
      if (neighbours.size() > 1) gpu::driver().make_memory_handle(&handle, own_.data());
    });
    const std::vector<gpu::MemoryHandle> handles = gather(communicator, handle);
    together<DeviceError>(communicator, [&] {
      for (const int other : neighbours) {
        windows_[other] =
            other == rank ? static_cast<std::byte*>(own_.data())
                          : mapped_.emplace_back(map_window(handles[other], device, other)).get();
      }
    });
    if (group.nodes() > 1) {
      network_.emplace(communicator, group.options(), peers_across_nodes(group, rank));
    }
  }

  std::span<std::byte* const> windows() const override { return windows_; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                void* stream) override {
    if (network_ && !(sends.empty() && receives.empty())) {
      network_->exchange(sends, receives, stream);
    }
  }

  void check() override {
    if (network_) network_->check();
  }

 private:
  gpu::Buffer own_;
  std::vector<MappedWindow> mapped_;
  std::vector<std::byte*> windows_;
  std::optional<Network> network_;
};

}  // namespace

std::unique_ptr<Transport> cuda_transport(const Communicator& communicator, const Group& group,
                                          std::size_t window_bytes) {
  return std::make_unique<CudaTransport>(communicator, group, window_bytes);
}

}  // namespace sparsetile::moe
