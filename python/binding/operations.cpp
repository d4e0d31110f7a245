// Every operation takes (stream, workspace, inputs..., results..., scalars...). It returns 0 once
// it has run, or, having done nothing, the bytes of workspace to call it with again.

#include <tvm/ffi/extra/c_env_api.h>

#include <vector>

#include "arguments.h"
#include "sparsetile/merge.h"
#include "sparsetile/mla.h"

namespace sparsetile::python {
namespace {

/// A call's stream and scratch memory. When Python names no stream, both are those of the
/// framework that the arrays came from, which saves it a second call.
class Queue {
 public:
  explicit Queue(Arguments& arguments) : from_framework_(arguments.skip_none()) {
    if (!from_framework_) context_.stream = reinterpret_cast<void*>(arguments.integer("stream"));
    if (!arguments.skip_none()) use_workspace(arguments.dl_tensor({"workspace"}));
  }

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

  const Context& context(Device device) {
    if (from_framework_ && device.type == DeviceType::kCuda) {
      context_.stream = TVMFFIEnvGetStream(kDLCUDA, device.index);
    }
    return context_;
  }

 private:
  void use_workspace(const DLTensor& bytes) {
    context_.workspace = static_cast<char*>(bytes.data) + bytes.byte_offset;
    context_.workspace_bytes = static_cast<std::size_t>(bytes.shape[0]);
  }

  bool from_framework_;
  Context context_;
  Object allocation_;
};

TVMFFIAny call_sparse_mla(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor q = arguments.tensor({"q"});
  const Tensor kv = arguments.tensor({"kv"});
  const Tensor indices = arguments.tensor({"indices"});
  SparseMlaOptions options;
  options.lengths = arguments.optional_tensor({"lengths"});
  options.sink = arguments.optional_tensor({"sink"});
  if (!arguments.skip_none()) options.q_offset = arguments.tensor({"q_offset"});
  const SparseMlaResult result{arguments.tensor({"out"}), arguments.tensor({"lse"}),
                               arguments.optional_tensor({"max_logits"})};
  if (!arguments.skip_none()) options.scale = static_cast<float>(arguments.real("scale"));
  options.value_dim = arguments.integer("value_dim");
  options.causal = arguments.boolean("causal");
  if (!arguments.skip_none()) options.q_offset = arguments.integer("q_offset");
  options.kv_stride = arguments.integer("kv_stride");
  options.batch_invariant = arguments.boolean("batch_invariant");
  if (arguments.boolean("flash_mla")) options.lse_convention = LseConvention::kFlashMla;

  const std::size_t bytes = sparse_mla_workspace_bytes(q, kv, indices, result, options);
  if (!queue.reserve(q.device, bytes)) return from_integer(static_cast<std::int64_t>(bytes));
  sparse_mla(q, kv, indices, result, options, queue.context(q.device));
  return from_integer(0);
}

TVMFFIAny call_merge_states(Arguments& arguments) {
  Queue queue(arguments);
  std::vector<AttentionState> parts;
  parts.reserve(arguments.remaining() / 2);
  while (arguments.remaining() > 2) {
    parts.push_back({arguments.tensor({"out", nullptr, "parts", parts.size()}),
                     arguments.tensor({"lse", nullptr, "parts", parts.size()})});
  }
  const AttentionState merged{arguments.tensor({"out"}), arguments.tensor({"lse"})};
  merge_states(parts, merged, queue.context(merged.out.device));
  return from_integer(0);
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(sparse_mla, call_sparse_mla)
SPARSETILE_EXPORT_TO_PYTHON(merge_states, call_merge_states)

}  // namespace sparsetile::python
