#pragma once

#include <cstddef>

#include "attention/padded_inputs.h"
#include "attention/plan.h"

namespace sparsetile::attn {

/// The GPU back end's plan for a problem, whose lists may get their memory before it runs.
class GpuCall {
 public:
  GpuCall(const Problem& problem, const gpu::DeviceFacts& facts)
      : problem_(problem),
        facts_(facts),
        plan_(make_plan(problem, facts)),
        padded_(problem, facts) {}

  std::size_t workspace_bytes() const { return plan_.workspace_bytes + padded_.bytes(); }

  void run(const Context& context) const;

 private:
  const Problem& problem_;
  const gpu::DeviceFacts& facts_;
  Plan plan_;
  PaddedInputs padded_;
};

}  // namespace sparsetile::attn
