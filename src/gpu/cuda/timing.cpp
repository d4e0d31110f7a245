#include "gpu/timing.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "gpu/cuda/cards.h"
#include "gpu/memory.h"

namespace sparsetile::gpu {
namespace {

/// Several times any card's L2 cache.
constexpr std::size_t kFlushBytes = std::size_t{256} << 20;

struct Release {
  int device;
  DriverCall<void*> Driver::*destroy;

  void operator()(void* handle) const { release(device, destroy, handle); }
};
using OwnedHandle = std::unique_ptr<void, Release>;

OwnedHandle make_event(int device) {
  void* event = nullptr;
  driver().create_event(&event, 0);
  return {event, {device, &Driver::destroy_event}};
}

OwnedHandle capture(const Stream& stream, const Enqueue& enqueue) {
  const Release destroy{stream.device(), &Driver::destroy_graph};
  void* graph = nullptr;
  driver().begin_capture(stream.handle(), CaptureMode::kGlobal);
  try {
    enqueue(stream.handle());
  } catch (...) {
    driver().end_capture.status(stream.handle(), &graph);
    destroy(graph);
    throw;
  }
  driver().end_capture(stream.handle(), &graph);
  return {graph, destroy};
}

}  // namespace

Stream::Stream(int device) : device_(device) {
  const DeviceScope scope(device);
  driver().create_stream(&handle_, 0);
}

Stream::~Stream() { release(device_, &Driver::destroy_stream, handle_); }

Graph::Graph(const Stream& stream, const Enqueue& enqueue) : device_(stream.device()) {
  const DeviceScope scope(device_);
  driver().instantiate(&executable_, capture(stream, enqueue).get(), 0);
}

Graph::~Graph() { release(device_, &Driver::destroy_executable, executable_); }

void Graph::replay(const Stream& stream) const {
  const DeviceScope scope(device_);
  driver().launch_graph(executable_, stream.handle());
}

double median_seconds(int device, const Enqueue& enqueue, int replays) {
  if (replays < 1) {
    fail("median_seconds", "replays is {}, expected at least 1", replays);
  }
  const DeviceScope scope(device);
  const Driver& cuda = driver();
  const Buffer flushed(device, kFlushBytes);
  const Stream stream(device);
  const Graph graph(stream, enqueue);
  const OwnedHandle start = make_event(device);
  const OwnedHandle stop = make_event(device);

  graph.replay(stream);  // The first replay also uploads the graph.
  std::vector<float> milliseconds(replays);
  for (float& time : milliseconds) {
    // The card is busy with the flush while the rest is queued, so the host's time does not count.
    zero_words(flushed.data(), kFlushBytes / 4, stream.handle());
    cuda.record_event(start.get(), stream.handle());
    graph.replay(stream);
    cuda.record_event(stop.get(), stream.handle());
    cuda.synchronize_stream(stream.handle());
    cuda.milliseconds_between(&time, start.get(), stop.get());
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  return (milliseconds[(replays - 1) / 2] + milliseconds[replays / 2]) / 2e3;
}

}  // namespace sparsetile::gpu
