#pragma once

#include <optional>
#include <vector>

#include "core/checks.h"
#include "gpu/launch.h"
#include "gpu/staging.h"
#include "kv_cache/kernels/params.h"
#include "rope/move.h"

namespace sparsetile::kv {

/// Where a cache's messages to its back end lie.
class Outbox {
 public:
  /// Loads the kernels, so that no later call fails half done for want of one.
  explicit Outbox(Device device);

 private:
  friend class Queue;

  Device device_;
  std::vector<device::Words4> on_host_;
  std::optional<gpu::Staging> staging_;
  const gpu::Kernel* prepare_ = nullptr;
  const gpu::Kernel* copy_ = nullptr;
};

/// The work of one call outside a graph, on either back end.
class Queue {
 public:
  Queue(const Checks& check, Outbox& outbox, void* stream);

  /// Room for the call's message. `send` follows the work that reads it.
  i32* reserve(std::int64_t words);
  void send();

  void prepare(const PrepareParams& params) const;
  void copy(const CopyParams& params) const;
  void move(const rope::Move& move) const;

 private:
  bool on_gpu() const { return scope_.has_value(); }

  Outbox& outbox_;
  void* stream_;
  std::optional<gpu::DeviceScope> scope_;
};

}  // namespace sparsetile::kv
