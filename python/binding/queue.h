#pragma once

// Every operation takes (stream, workspace, inputs..., results..., scalars...). It returns 0 once
// it has run, or, having done nothing, the bytes of workspace to call it with again.

#include <tvm/ffi/extra/c_env_api.h>

#include "arguments.h"

namespace sparsetile::python {

/// A call's stream and scratch memory. When Python names no stream, both are those of the
/// framework that the arrays came from, which saves it a second call.
class Queue {
 public:
  explicit Queue(Arguments& arguments) : from_framework_(arguments.skip_none()) {
    if (!from_framework_) context_.stream = reinterpret_cast<void*>(arguments.integer("stream"));
    if (!arguments.skip_none()) use_workspace(arguments.dl_tensor({"workspace"}));
  }

  void* stream(Device device) const {
    const bool implied = from_framework_ && device.type == DeviceType::kCuda;
    return implied ? TVMFFIEnvGetStream(kDLCUDA, device.index) : context_.stream;
  }

  /// Calls `operation(context)` with a workspace of `bytes`, and gives the binding's return value.
  template <class Operation>
  TVMFFIAny run(Device device, std::size_t bytes, const Operation& operation) {
    if (!reserve(device, bytes)) return from_integer(static_cast<std::int64_t>(bytes));
    context_.stream = stream(device);
    operation(context_);
    return from_integer(0);
  }

 private:
  /// Whether a workspace of `bytes` is now at hand.
  bool reserve(Device device, std::size_t bytes) {
    if (bytes <= context_.workspace_bytes) return true;
    if (!from_framework_) return false;
    auto extent = static_cast<std::int64_t>(bytes);
    DLTensor wanted{nullptr, {kDLCUDA, device.index}, 1, {kDLUInt, 8, 1}, &extent, nullptr, 0};
    TVMFFIObjectHandle handle = nullptr;
    if (TVMFFIEnvTensorAlloc(&wanted, &handle) != 0) {
      // Python tries next, and so raises the framework's own out-of-memory error.
      TVMFFIErrorMoveFromRaised(&handle);
      ReleaseObject()(handle);
      return false;
    }
    // Freed when the call returns: the framework reuses memory only in the stream's order.
    allocation_.reset(handle);
    use_workspace(*TVMFFITensorGetDLTensorPtr(handle));
    return true;
  }

  void use_workspace(const DLTensor& bytes) {
    context_.workspace = static_cast<char*>(bytes.data) + bytes.byte_offset;
    context_.workspace_bytes = static_cast<std::size_t>(bytes.shape[0]);
  }

  bool from_framework_;
  Context context_;
  Object allocation_;
};

}  // namespace sparsetile::python
