#pragma once

#include <memory>
#include <mutex>

#include "moe/group.h"
#include "moe/transport.h"

namespace sparsetile::moe {

/// A checked dispatch. Of one without cargo, only the ids, weights and routes count.
struct DispatchCall {
  Cargo cargo = Cargo::kPlain;
  Tokens tokens{};
  Dispatched got{};
  /// Set when this rank refused the call: it takes part with no tokens, and writes nothing.
  Fault refusal{};

  i64 token_count() const { return refusal ? 0 : tokens.expert_ids.shape[0]; }
};

/// A checked combine. Of a refused one, only `routes` counts, which may be null.
struct CombineCall {
  Tensor expert_rows{};
  const i32* routes = nullptr;
  Tensor out{};
  Fault refusal{};
};

/// One rank's back end. Its calls do not throw the refusal that they are given.
class Engine {
 public:
  Engine(Group group, int rank, std::unique_ptr<Transport> transport);
  virtual ~Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const Group& group() const { return group_; }
  int rank() const { return rank_; }

  /// Held during a call, since a caller's threads may share a rank.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  virtual i64 route_words() const = 0;
  virtual void dispatch(const DispatchCall& call, void* stream) = 0;
  virtual void combine(const CombineCall& call, void* stream) = 0;
  virtual void check(void* stream) = 0;
  virtual Traffic traffic(void* stream) = 0;

 protected:
  const Group group_;
  const int rank_;
  const int node_;
  /// Marks this rank's routes as its own.
  const u32 signature_;
  const std::unique_ptr<Transport> transport_;

 private:
  std::mutex mutex_;
};

/// What a back end takes for one rank.
struct Footprint {
  i64 buffer_bytes = 0;
  i64 route_words = 0;
};

Footprint cpu_footprint(const Group& group, int rank);
/// Its buffers are the rank's window.
Footprint gpu_footprint(const Group& group, int rank);

/// `sharers` is the number of ranks that run on this rank's processor or card.
std::unique_ptr<Engine> make_cpu_engine(Group group, int rank, std::unique_ptr<Transport> transport,
                                        int sharers);
std::unique_ptr<Engine> make_gpu_engine(Group group, int rank, std::unique_ptr<Transport> transport,
                                        int sharers);

/// Compiles and loads all that a group can launch. A load waits for the card's running kernels, so
/// it must come before any that wait for another rank.
void load_group_kernels(const GroupOptions& options);

}  // namespace sparsetile::moe
