#pragma once

// What carries a group's bytes. Ranks that map one another's windows store and load there, and
// signal by flags. All else goes through `exchange`, between kernels.

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "sparsetile/moe.h"

namespace sparsetile::moe {

class Group;

/// A place in the order of a rank's launches.
struct Mark {
  std::int64_t dispatches = 0;
  /// Since the last dispatch began.
  std::int64_t launches = 0;

  friend auto operator<=>(const Mark&, const Mark&) = default;
};

/// One rank's end. Only its own thread calls it.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Each rank's window of device memory, as this rank's kernels reach it: those of this rank's
  /// node, and either all others or none (null). Empty on the CPU. Windows start as zeros.
  virtual std::span<std::byte* const> windows() const { return {}; }

  /// Every rank calls it at the same points, also with no messages. Those between two ranks match
  /// in order, and have equal sizes. None is empty or to this rank.
  ///
  /// On the CPU it returns when done, or throws Timeout. On the GPU, messages lie in this rank's
  /// window, go to ranks whose windows are null, and are queued on `stream`, which may be
  /// capturing. If they are still unfinished a little after the time-out, the transport lets the
  /// stream go on: the next kernel finds which message is missing, and names its sender.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives,
                        void* stream) = 0;

  /// Whether a peer may still touch the messages of an exchange that has thrown.
  virtual bool lingers() const { return false; }

  /// Throws a failure of the transport itself. Waits for nothing.
  virtual void check() {}

  // Ranks in one process share hardware queues and the driver's locks, so a kernel that waits is
  // launched only after those that it waits for. Between processes these do nothing.

  /// Says that this rank has launched all up to `mark`.
  virtual void reach(Mark /*mark*/) {}
  /// Waits until all ranks have reached `mark`, or gives the rank that did not in time.
  virtual std::optional<int> await(Mark /*mark*/) { return std::nullopt; }
  /// A rank that replays a graph reaches no marks. So after this, the first `await` to last a tenth
  /// of the time-out blames nobody, and leaves all waiting to the kernels from then on.
  virtual void expect_graphs() {}
};

/// The transports of ranks that are threads of this process. `window_bytes` is by rank, and empty
/// on the CPU.
std::vector<std::unique_ptr<Transport>> thread_transports(std::span<const Device> devices,
                                                          std::span<const std::size_t> window_bytes,
                                                          double timeout);

/// CUDA IPC within a node and NCCL across nodes. All ranks call it, and it fails on all or none. It
/// allocates this rank's window; the sizes differ by rank.
std::unique_ptr<Transport> cuda_transport(const Communicator& communicator, const Group& group,
                                          std::size_t window_bytes);

}  // namespace sparsetile::moe
