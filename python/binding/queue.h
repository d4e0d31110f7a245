#pragma once

// Every operation takes (stream, workspace, inputs..., results..., scalars...). It returns 0 once
// it has run, or, having done nothing, the bytes of workspace to call it with again.

#include "arguments.h"
#include "core/workspace.h"

namespace sparsetile::python {

/// A call's stream and scratch memory. The workspace is None, an array, or the address of a
/// WorkspaceLender, which saves a second call.
class Queue final : WorkspaceLender {
 public:
  explicit Queue(Arguments& arguments) {
    context_.stream = reinterpret_cast<void*>(arguments.integer("stream"));
    lender_ = static_cast<WorkspaceLender*>(arguments.optional_pointer());
    if (lender_ != nullptr || arguments.skip_none()) return;
    const DLTensor& workspace = arguments.dl_tensor({"workspace"});
    context_.workspace = address_of(workspace);
    context_.workspace_bytes = static_cast<std::size_t>(workspace.shape[0]);
  }

  /// Calls `operation(context)`, and gives the binding's return value.
  template <class Operation>
  TVMFFIAny run(const Operation& operation) {
    operation(context_);
    return from_integer(missing_bytes_);
  }

 private:
  void* lend(std::size_t bytes) override {
    void* memory = lender_ != nullptr ? lender_->lend(bytes) : nullptr;
    if (memory == nullptr) missing_bytes_ = static_cast<std::int64_t>(bytes);
    return memory;
  }

  Context context_;
  WorkspaceLender* lender_ = nullptr;
  std::int64_t missing_bytes_ = 0;
};

}  // namespace sparsetile::python
