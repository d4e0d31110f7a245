#pragma once

// The kernels of dispatch and combine, and what a call's tensors put in their parameters.

#include <optional>

#include "gpu/launch.h"
#include "moe/engine.h"
#include "moe/window.h"

namespace sparsetile::moe {

/// A loaded kernel, with the shared memory that it needs for one group.
struct StepKernel {
  const gpu::Kernel* kernel = nullptr;
  int shared_bytes = 0;
};

struct StepKernels {
  StepKernels(const GroupOptions& options, const GroupShape& shape);

  /// The faster one if the rows allow it.
  const StepKernel& sum_for(const SumParams& params) const;

  StepKernel send;
  StepKernel receive;
  const gpu::Kernel* turn = nullptr;
  StepKernel sum_vectors;
  StepKernel sum_elements;
};

// These leave the round, the orders and the cost to the caller.
SendParams send_params(const Group& group, const GroupShape& shape, const DispatchCall& call);
ReceiveParams receive_params(const Group& group, const GroupShape& shape, const DispatchCall& call);

/// Where it pays, sends the scales of `receive` to the routes, and says how to bring them back.
std::optional<TurnParams> divert_scales(ReceiveParams& receive);

/// Leaves the orders and the cost to the caller.
SumParams sum_params(const Group& group, const WindowMap& map, const CombineCall& call, int round,
                     Level level);

}  // namespace sparsetile::moe
