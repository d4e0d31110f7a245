#include "moe/transports/watchdog.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>

namespace sparsetile::moe {

Watchdog::Watchdog(std::uint32_t& word, double seconds, std::function<void()> bark)
    : thread_([this, &word, seconds, bark = std::move(bark)] {
        if (watch(word, seconds)) bark();
      }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    called_off_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

bool Watchdog::watch(std::uint32_t& word, double seconds) {
  // A graph stores the same values each time. Replacing them tells one piece of work from the next.
  constexpr std::uint32_t kSeen = 2;
  const std::chrono::duration<double> limit(seconds);
  const std::chrono::duration<double> period(std::clamp(seconds / 20, 0.001, 0.1));
  auto seen_at = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, period, [&] { return called_off_; })) {
    const auto now = std::chrono::steady_clock::now();
    std::uint32_t state = kBegun;
    if (std::atomic_ref(word).compare_exchange_strong(state, kSeen)) {
      seen_at = now;
    } else if (state == kSeen && now - seen_at >= limit) {
      return true;
    }
  }
  return false;
}

bool finishes_within(double seconds, std::function<void()> work) {
  // A longer wait would overflow the clock.
  constexpr double kLongestSeconds = 1e9;
  std::packaged_task<void()> task(std::move(work));
  std::future<void> result = task.get_future();
  std::thread(std::move(task)).detach();
  const std::chrono::duration<double> limit(std::min(seconds, kLongestSeconds));
  if (result.wait_for(limit) != std::future_status::ready) return false;
  result.get();
  return true;
}

}  // namespace sparsetile::moe
