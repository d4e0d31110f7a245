#include "gpu/staging.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "gpu/cuda/cards.h"

namespace sparsetile::gpu {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kFirstBytes = std::size_t{256} << 10;
/// A ring of this size waits for room, where a smaller one grows.
constexpr std::size_t kAmpleBytes = std::size_t{32} << 20;

constexpr unsigned kPortableAndMapped = 3;
constexpr unsigned kWithoutTiming = 2;

}  // namespace

class Staging::Ring {
 public:
  explicit Ring(int device) : device_(device) {}
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  ~Ring() {
    try {
      const DeviceScope scope(device_);
      const SetUpScope set_up;
      for (void* event : events_) {
        driver().synchronize_event.status(event);
        driver().destroy_event.status(event);
      }
      for (void* memory : memories_) driver().free_host.status(memory);
    } catch (const Error&) {
      return;  // The context has failed, or the process is ending.
    }
  }

  void* reserve(std::size_t bytes) {
    const SetUpScope set_up;  // Another thread may be capturing.
    bytes = round_up(std::max<std::size_t>(bytes, 1), kAlignment);
    while (!unread_.empty() && driver().query_event.status(unread_.front().event) == 0) retire();
    std::optional<std::size_t> place;
    while (!(place = find_room(bytes))) {
      if (capacity_ < std::max(bytes, kAmpleBytes)) {
        grow(bytes);
      } else {
        driver().synchronize_event(unread_.front().event);
        retire();
      }
    }
    if (spare_events_.empty()) {
      void* event = nullptr;
      driver().create_event(&event, kWithoutTiming);
      events_.push_back(event);
      spare_events_.push_back(event);
    }
    reserved_ = {*place, *place + bytes, spare_events_.back()};
    return static_cast<std::byte*>(memories_.back()) + *place;
  }

  void send(void* stream) {
    driver().record_event(reserved_.event, stream);
    unread_.push_back(reserved_);
    spare_events_.pop_back();
  }

 private:
  struct Message {
    std::size_t begin = 0;
    std::size_t end = 0;
    /// Complete once the message has been read.
    void* event = nullptr;
  };

  std::optional<std::size_t> find_room(std::size_t bytes) const {
    if (unread_.empty()) return bytes <= capacity_ ? std::optional<std::size_t>(0) : std::nullopt;
    const std::size_t oldest = unread_.front().begin;
    const std::size_t next = unread_.back().end;
    const bool wrapped = next <= oldest;
    if (next + bytes <= (wrapped ? oldest : capacity_)) return next;
    if (!wrapped && bytes <= oldest) return 0;
    return std::nullopt;
  }

  void retire() {
    spare_events_.push_back(unread_.front().event);
    unread_.pop_front();
  }

  /// The old memory stays: its messages may be unread, and freeing it would wait for the card.
  void grow(std::size_t bytes) {
    const std::size_t capacity = std::max({kFirstBytes, 2 * capacity_, std::bit_ceil(2 * bytes)});
    void* memory = nullptr;
    driver().allocate_host(&memory, capacity, kPortableAndMapped);
    memories_.push_back(memory);
    capacity_ = capacity;
    unread_.clear();
  }

  int device_;
  /// The last is the ring.
  std::vector<void*> memories_;
  std::size_t capacity_ = 0;
  std::vector<void*> events_;
  std::vector<void*> spare_events_;
  std::deque<Message> unread_;
  Message reserved_;
};

Staging::Staging(int device) : ring_(std::make_unique<Ring>(device)) {}
Staging::~Staging() = default;

void* Staging::reserve(std::size_t bytes) { return ring_->reserve(bytes); }
void Staging::send(void* stream) { ring_->send(stream); }

bool is_capturing(void* stream) {
  int status = 0;
  driver().is_capturing(stream, &status);
  return status != 0;
}

}  // namespace sparsetile::gpu
