#pragma once

// Objects of the library that Python holds, and the arguments of the calls that make them.

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include "arguments.h"

namespace sparsetile::python {

/// Numbers, not addresses, since an exported graph may outlive what it names.
template <class Held>
class Registry {
 public:
  static std::int64_t keep(Held object) {
    Registry& all = instance();
    const std::scoped_lock lock(all.mutex_);
    all.objects_.emplace(++all.last_, std::move(object));
    return all.last_;
  }

  static std::optional<Held> find(std::int64_t number) {
    Registry& all = instance();
    const std::scoped_lock lock(all.mutex_);
    const auto found = all.objects_.find(number);
    return found == all.objects_.end() ? std::nullopt : std::optional(found->second);
  }

  /// The caller destroys it, which may wait for a card, outside the lock.
  static auto take(std::int64_t number) {
    Registry& all = instance();
    const std::scoped_lock lock(all.mutex_);
    return all.objects_.extract(number);
  }

 private:
  /// Never destroyed: the driver may be gone by then.
  static Registry& instance() {
    static auto& all = *new Registry;
    return all;
  }

  std::mutex mutex_;
  std::unordered_map<std::int64_t, Held> objects_;
  std::int64_t last_ = 0;
};

inline std::optional<std::int64_t> maybe_integer(Arguments& arguments, std::string_view name) {
  if (arguments.skip_none()) return std::nullopt;
  return arguments.integer(name);
}

/// A list comes as its address and length.
template <class T>
std::span<T> next_list(Arguments& arguments) {
  auto* data = reinterpret_cast<T*>(arguments.integer("a list"));
  return {data, static_cast<std::size_t>(arguments.integer("a list"))};
}

}  // namespace sparsetile::python
