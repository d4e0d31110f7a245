// Ranks as threads of one process. On the CPU a receiver copies from its sender's memory. On the
// GPU every rank reaches every window, and the threads only keep their launches in order.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "core/errors.h"
#include "gpu/memory.h"
#include "gpu/peers.h"
#include "moe/transport.h"

namespace sparsetile::moe {
namespace {

struct Member {
  Mark reached;
  bool gone = false;
  std::span<const Message> sends;
};

/// What the ranks share. It lives until the last has gone, and so do all the windows.
struct Hub {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Member> members;
  /// The first rank that was waited for in vain. No wait succeeds after that.
  std::optional<int> missing;
  bool expects_graphs = false;
  bool awaits = true;
  double timeout = 0;
  std::vector<gpu::Buffer> buffers;
  std::vector<std::byte*> windows;

  bool all_reached(Mark mark) const {
    return std::ranges::all_of(members, [&](const Member& one) { return one.reached >= mark; });
  }
};

class ThreadTransport : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}
  ThreadTransport(const ThreadTransport&) = delete;
  ThreadTransport& operator=(const ThreadTransport&) = delete;

  ~ThreadTransport() override {
    const std::scoped_lock lock(hub_->mutex);
    hub_->members[rank_].gone = true;
    hub_->changed.notify_all();
  }

  std::span<std::byte* const> windows() const override { return hub_->windows; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                void* /*stream*/) override {
    const Mark posted{++exchanges_, 0};
    const Mark copied{exchanges_, 1};
    hub_->members[rank_].sends = sends;
    reach(posted);
    if (const std::optional<int> missing = await(posted)) {
      fail<Timeout>("exchange", "rank {} has gone, or did not answer within {} s", *missing,
                    hub_->timeout);
    }
    const std::optional<int> unmatched = copy(receives);
    // Every rank is in this call now, so this wait needs no deadline.
    reach(copied);
    std::unique_lock lock(hub_->mutex);
    hub_->changed.wait(lock, [&] { return hub_->all_reached(copied); });
    if (unmatched) fail("exchange", "rank {} sent no message of the expected size", *unmatched);
  }

  void reach(Mark mark) override {
    const std::scoped_lock lock(hub_->mutex);
    Mark& reached = hub_->members[rank_].reached;
    const Mark before = reached;
    reached = std::max(reached, mark);
    // Only the rank that was last can end a wait.
    const bool was_last = std::ranges::none_of(
        hub_->members, [&](const Member& other) { return other.reached <= before; });
    if (was_last) hub_->changed.notify_all();
  }

  std::optional<int> await(Mark mark) override {
    Hub& hub = *hub_;
    std::unique_lock lock(hub.mutex);
    const auto lost = [&] {
      return std::ranges::find_if(
          hub.members, [&](const Member& one) { return one.gone && one.reached < mark; });
    };
    const auto is_settled = [&] {
      return hub.missing || !hub.awaits || hub.all_reached(mark) || lost() != hub.members.end();
    };
    const std::chrono::duration<double> tenth(hub.timeout / 10);
    hub.changed.wait_for(lock, tenth, is_settled);
    hub.changed.wait_for(lock, 9 * tenth, [&] { return is_settled() || hub.expects_graphs; });
    if (hub.expects_graphs && !hub.all_reached(mark)) {
      hub.awaits = false;
      hub.changed.notify_all();
    }
    if (!hub.missing && hub.awaits && !hub.all_reached(mark)) {
      const auto last = lost() != hub.members.end()
                            ? lost()
                            : std::ranges::min_element(hub.members, {}, &Member::reached);
      hub.missing = static_cast<int>(last - hub.members.begin());
      hub.changed.notify_all();
    }
    return hub.missing;
  }

  void expect_graphs() override {
    const std::scoped_lock lock(hub_->mutex);
    hub_->expects_graphs = true;
    hub_->changed.notify_all();
  }

 private:
  /// Gives the first peer whose message does not match.
  std::optional<int> copy(std::span<const Message> receives) noexcept {
    next_send_.assign(hub_->members.size(), 0);
    for (const Message& receive : receives) {
      const std::span<const Message> sends = hub_->members[receive.peer].sends;
      std::size_t& next = next_send_[receive.peer];
      while (next < sends.size() && sends[next].peer != rank_) ++next;
      if (next == sends.size() || sends[next].bytes != receive.bytes) return receive.peer;
      std::memcpy(receive.data, sends[next++].data, receive.bytes);
    }
    return std::nullopt;
  }

  std::shared_ptr<Hub> hub_;
  int rank_;
  std::int64_t exchanges_ = 0;
  std::vector<std::size_t> next_send_;
};

void make_windows(Hub& hub, std::span<const Device> devices, std::span<const std::size_t> bytes) {
  for (std::size_t rank = 0; rank < bytes.size(); ++rank) {
    const int card = devices[rank].index;
    for (const Device& peer : devices) gpu::enable_peer_access(card, peer.index);
    const gpu::Buffer& buffer = hub.buffers.emplace_back(card, bytes[rank]);
    gpu::fill_bytes(card, buffer.data(), 0, buffer.bytes());
    gpu::synchronize(card);
    hub.windows.push_back(static_cast<std::byte*>(buffer.data()));
  }
}

}  // namespace

std::vector<std::unique_ptr<Transport>> thread_transports(std::span<const Device> devices,
                                                          std::span<const std::size_t> window_bytes,
                                                          double timeout) {
  const auto hub = std::make_shared<Hub>();
  hub->members.resize(devices.size());
  hub->timeout = timeout;
  make_windows(*hub, devices, window_bytes);
  std::vector<std::unique_ptr<Transport>> transports(devices.size());
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    transports[rank] = std::make_unique<ThreadTransport>(hub, rank);
  }
  return transports;
}

}  // namespace sparsetile::moe
