#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

namespace sparsetile::moe {

/// Notices work that has begun and does not end, even in a graph that replays without the host.
/// The stream stores `kBegun` in a word of host memory before the work, and `kEnded` after it.
class Watchdog {
 public:
  static constexpr std::uint32_t kEnded = 0;
  static constexpr std::uint32_t kBegun = 1;

  /// Calls `bark` at most once, on a thread of its own, when one piece of work has lasted
  /// `seconds`.
  Watchdog(std::uint32_t& word, double seconds, std::function<void()> bark);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

 private:
  /// Whether work got stuck before the watch was called off.
  bool watch(std::uint32_t& word, double seconds);

  std::mutex mutex_;
  std::condition_variable wake_;
  bool called_off_ = false;
  std::thread thread_;
};

/// Runs `work` on a thread of its own, and tells whether it ended within `seconds`. If so, what it
/// threw is thrown here. If not, it runs on, so it must own all that it uses.
bool finishes_within(double seconds, std::function<void()> work);

}  // namespace sparsetile::moe
