#include "gpu/cuda/cards.h"

#include <array>
#include <atomic>
#include <utility>

namespace sparsetile::gpu {
namespace {

Card describe_card(int device) {
  const Driver& cuda = driver();
  Card card;
  cuda.device_at(&card.handle, device);
  const auto attribute = [&](DeviceAttribute which) {
    int value = 0;
    cuda.device_attribute(&value, which, card.handle);
    return value;
  };
  std::array<char, 256> name{};
  cuda.device_name(name.data(), name.size() - 1, card.handle);
  card.name = name.data();
  cuda.device_memory(&card.memory_bytes, card.handle);
  card.real.architecture = attribute(DeviceAttribute::kCapabilityMajor) * 10 +
                           attribute(DeviceAttribute::kCapabilityMinor);
  card.real.multiprocessors = attribute(DeviceAttribute::kMultiprocessors);
  card.real.shared_bytes = attribute(DeviceAttribute::kMaxSharedBytesOptIn);
  try {
    card.planned =
        plan_card(card.real, forced_architecture(), fmt::format("cuda:{} ({})", device, card.name));
  } catch (const Error&) {
    card.refusal = std::current_exception();
  }
  return card;
}

std::vector<Card> describe_cards() {
  int count = 0;
  driver().device_count(&count);
  std::vector<Card> found(count);
  for (int device = 0; device < count; ++device) {
    found[device] = describe_card(device);
  }
  return found;
}

const Card& card_at(int device) {
  const std::vector<Card>& all = cards();
  if (device < 0 || std::cmp_greater_equal(device, all.size())) {
    fail<DeviceError>("cuda", "there is no device cuda:{}; the driver sees {}", device, all.size());
  }
  return all[device];
}

void* primary_context(int device) {
  const Card& card = card_at(device);
  static auto& contexts = *new std::vector<std::atomic<void*>>(cards().size());
  void* context = contexts[device].load(std::memory_order_acquire);
  if (context == nullptr) {
    // Threads that race here get the same context, and it is never released.
    driver().retain_primary_context(&context, card.handle);
    contexts[device].store(context, std::memory_order_release);
  }
  return context;
}

}  // namespace

const std::vector<Card>& cards() {
  // Never destroyed, like the other tables: threads and destructors may call while the process
  // ends.
  static const auto& all = *new std::vector<Card>(describe_cards());
  return all;
}

const DeviceFacts& device_facts(int device) {
  const Card& card = card_at(device);
  if (card.refusal) std::rethrow_exception(card.refusal);
  return card.planned;
}

DeviceScope::DeviceScope(int device) {
  void* wanted = primary_context(device);
  void* current = nullptr;
  driver().current_context(&current);
  if (current != wanted) {
    driver().push_context(wanted);
    pushed_ = true;
  }
}

DeviceScope::~DeviceScope() {
  if (pushed_) {
    void* popped = nullptr;
    driver().pop_context.status(&popped);
  }
}

void release(int device, DriverCall<void*> Driver::*destroy, void* handle) noexcept {
  if (handle == nullptr) {
    return;
  }
  try {
    const DeviceScope scope(device);
    // A garbage collector may drop the owner in the middle of a capture.
    const SetUpScope outside_any_graph;
    (driver().*destroy)(handle);
  } catch (const Error&) {
    return;
  }
}

}  // namespace sparsetile::gpu
