#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace sparsetile::cpu {

inline constexpr int kMaxThreads = 4096;

/// Sets the threads of later calls, for the whole process. 0 restores OpenMP's default.
/// Throws InvalidArgument outside 0 to kMaxThreads.
void set_threads(int count);

/// The threads that a call may use. It is 1 in a forked child, where OpenMP would hang.
int thread_count();

/// Calls `body(item, worker)` for each item below `items`, on at most `workers` threads. A worker
/// is a number below `workers` that no two calls hold at once. If a call throws, items not yet
/// begun are dropped and the first exception is thrown again here.
void parallel_for(std::int64_t items, int workers,
                  const std::function<void(std::int64_t item, int worker)>& body);

/// Calls `body(item, state)` as `parallel_for` does. Each thread has a `State(arguments...)`, which
/// it makes itself so that the buffers lie in memory near it.
template <class State, class Body, class... Arguments>
void parallel_for_with(std::int64_t items, int workers, const Body& body,
                       const Arguments&... arguments) {
  std::vector<std::optional<State>> states(workers);
  parallel_for(items, workers, [&](std::int64_t item, int worker) {
    std::optional<State>& state = states[worker];
    if (!state) state.emplace(arguments...);
    body(item, *state);
  });
}

}  // namespace sparsetile::cpu
