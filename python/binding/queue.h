#pragma once

// Every operation takes (stream, workspace, inputs..., results..., scalars...). It returns 0 once
// it has run, or, having done nothing, the bytes of workspace to call it with again.

#include <tvm/ffi/extra/c_env_api.h>

#include "arguments.h"
#include "core/workspace.h"

namespace sparsetile::python {

/// A call's stream and scratch memory. When Python names no stream, both are those of the
/// framework that the arrays came from, which saves it a second call.
class Queue final : WorkspaceLender {
 public:
  explicit Queue(Arguments& arguments) : from_framework_(arguments.skip_none()) {
    if (!from_framework_) context_.stream = reinterpret_cast<void*>(arguments.integer("stream"));
    if (arguments.skip_none()) return;
    const DLTensor& workspace = arguments.dl_tensor({"workspace"});
    context_.workspace = address_of(workspace);
    context_.workspace_bytes = static_cast<std::size_t>(workspace.shape[0]);
  }

  /// Calls `operation(context)`, and gives the binding's return value.
  template <class Operation>
  TVMFFIAny run(Device device, const Operation& operation) {
    card_ = device.index;
    if (from_framework_ && device.type == DeviceType::kCuda) {
      context_.stream = TVMFFIEnvGetStream(kDLCUDA, card_);
    }
    operation(context_);
    return from_integer(missing_bytes_);
  }

 private:
  void* lend(std::size_t bytes) override {
    auto extent = static_cast<std::int64_t>(bytes);
    if (from_framework_) {
      DLTensor wanted{nullptr, {kDLCUDA, card_}, 1, {kDLUInt, 8, 1}, &extent, nullptr, 0};
      TVMFFIObjectHandle handle = nullptr;
      if (TVMFFIEnvTensorAlloc(&wanted, &handle) == 0) {
        // Freed when the call returns: the framework reuses memory only in the stream's order.
        allocation_.reset(handle);
        return address_of(*TVMFFITensorGetDLTensorPtr(handle));
      }
      // Python tries next, and so raises the framework's own out-of-memory error.
      TVMFFIErrorMoveFromRaised(&handle);
      ReleaseObject()(handle);
    }
    missing_bytes_ = extent;
    return nullptr;
  }

  bool from_framework_;
  int card_ = 0;
  Context context_;
  Object allocation_;
  std::int64_t missing_bytes_ = 0;
};

}  // namespace sparsetile::python
