#pragma once

#include <functional>
#include <map>
#include <mutex>

namespace sparsetile::gpu {

/// Values that are made once for each key and never move, such as a family's kernel specs.
template <class Key, class Value>
class Memo {
 public:
  /// `key` may be a view of a Key, which is then copied only if it is new.
  template <class KeyView, class Make>
  const Value& get(const KeyView& key, const Make& make) {
    const std::lock_guard lock(mutex_);
    const auto found = values_.find(key);
    return (found != values_.end() ? found : values_.emplace(Key(key), make()).first)->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value, std::less<>> values_;
};

}  // namespace sparsetile::gpu
