#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "gpu/peers.h"
#include "moe/transports/cuda/nccl.h"
#include "moe/transports/watchdog.h"
#include "sparsetile/moe.h"

namespace sparsetile::moe {

/// A rank's link to the other nodes: an NCCL communicator, which a watchdog aborts when an exchange
/// outlasts the time-out. NCCL's kernels have no deadline of their own.
class Network {
 public:
  /// All ranks call it. It connects to `peers`, who name this rank in turn.
  Network(const Communicator& communicator, const GroupOptions& options, std::vector<int> peers);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  /// Queues nothing once the communicator has been aborted.
  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream);

  /// Throws Timeout once the communicator has been aborted.
  void check() const;

 private:
  void mark(std::uint32_t state, void* stream) const;
  void give_up() noexcept;

  int device_;
  double timeout_;
  std::vector<int> peers_;
  std::optional<gpu::HostBuffer> progress_;
  Nccl::Handle handle_ = nullptr;
  bool was_captured_ = false;
  /// Held around calls on `handle_`, which an abort frees.
  std::timed_mutex in_use_;
  std::atomic<bool> given_up_ = false;
  /// NCCL's own status when the watchdog gave up.
  std::atomic<int> last_status_ = 0;
  std::optional<Watchdog> watchdog_;
};

}  // namespace sparsetile::moe
