#pragma once

#include <functional>

// Streams, graphs and timing, for programs and tests. Operations use none of them.

namespace sparsetile::gpu {

/// A stream whose work is ordered with that of the default stream.
class Stream {
 public:
  explicit Stream(int device);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  int device() const { return device_; }
  /// For `Context::stream`.
  void* handle() const { return handle_; }

 private:
  int device_;
  void* handle_ = nullptr;
};

/// Queues work on the stream that it is given.
using Enqueue = std::function<void(void* stream)>;

/// Work recorded once, to be queued many times.
class Graph {
 public:
  /// Captures, without running it, what `enqueue` queues. The capture is in the strictest mode: an
  /// allocation or a synchronisation on any thread fails it.
  Graph(const Stream& stream, const Enqueue& enqueue);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// Queues the work.
  void replay(const Stream& stream) const;

 private:
  int device_;
  void* executable_ = nullptr;
};

/// The time of the work with a cold L2 cache: the median of `replays` replays of its graph, each
/// timed by events after 256 MiB were written. The work has ended on return.
double median_seconds(int device, const Enqueue& enqueue, int replays);

}  // namespace sparsetile::gpu
