// A built-in function of Python that calls an operation with ordinary PyTorch tensors. It reads
// them in place, where tvm_ffi makes two objects on the heap for each.

#include <array>
#include <cstdint>
#include <memory>

#include "arguments.h"
#include "core/workspace.h"
#include "cpython.h"
#include "gpu/cuda/shared_library.h"

namespace sparsetile::python {
namespace {

constexpr PyObject* kNone = &_Py_NoneStruct;
constexpr PyObject* kTrue = &_Py_TrueStruct;
constexpr PyObject* kFalse = &_Py_FalseStruct;

/// What Python hands over once, and the process keeps.
struct Torch {
  /// Null if this PyTorch has none.
  const DLPackExchangeAPI* exchange;
  PyObject* tensor_type;
  PyObject* parameter_type;
  PyObject* is_neg;
  PyObject* is_grad_enabled;
  PyObject* raise_pending;
  PyObject* requires_grad_name;
} torch;

/// Drops a new reference, which may be null, and gives its address to compare.
const PyObject* identity(PyObject* reference) {
  Py_DecRef(reference);
  return reference;
}

/// Whether an operation may take the array as it is. Also false with a Python error set.
bool is_ordinary(PyObject* array) {
  const PyObject* type = identity(PyObject_Type(array));
  if (type != torch.tensor_type && type != torch.parameter_type) return false;
  const PyObject* requires_grad = identity(PyObject_GetAttr(array, torch.requires_grad_name));
  const bool needs_no_gradient =
      requires_grad == kFalse ||
      (requires_grad == kTrue && identity(PyObject_CallNoArgs(torch.is_grad_enabled)) == kFalse);
  return needs_no_gradient &&
         identity(PyObject_CallFunctionObjArgs(torch.is_neg, array, nullptr)) == kFalse;
}

/// PyTorch's allocator for the current card and stream, from its stable C interface. Older
/// versions lack it.
struct RawAllocator {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  gpu::Symbol<std::uint64_t, void**> allocate{library,
                                              "aoti_torch_cuda_caching_allocator_raw_alloc"};
  gpu::Symbol<void*> free{library, "aoti_torch_cuda_caching_allocator_raw_delete"};
};

const RawAllocator& raw_allocator() {
  static const RawAllocator allocator;
  return allocator;
}

/// Scratch memory from PyTorch. It goes back when the call returns, since PyTorch reuses memory
/// only in the stream's order.
class Scratch final : public WorkspaceLender {
 public:
  Scratch(DLDevice device, bool is_current) : device_(device), is_current_(is_current) {}

  /// After a failure Python tries, and so raises PyTorch's own out-of-memory error.
  void* lend(std::size_t bytes) override {
    return is_current_ && raw_allocator().allocate.exists() ? lend_block(bytes)
                                                            : lend_tensor(bytes);
  }

 private:
  /// Skips the dispatcher and the making of a tensor.
  void* lend_block(std::size_t bytes) {
    void* block = nullptr;
    if (raw_allocator().allocate.status(bytes, &block) != 0) return nullptr;
    block_.reset(block);
    return block;
  }

  void* lend_tensor(std::size_t bytes) {
    auto extent = static_cast<std::int64_t>(bytes);
    DLTensor wanted{nullptr, device_, 1, {kDLUInt, 8, 1}, &extent, nullptr, 0};
    DLManagedTensorVersioned* made = nullptr;
    const auto ignore = [](void* /*context*/, const char* /*kind*/, const char* /*message*/) {};
    if (torch.exchange->managed_tensor_allocator(&wanted, &made, nullptr, ignore) != 0) {
      return nullptr;
    }
    tensor_.reset(made);
    return address_of(made->dl_tensor);
  }

  struct GiveBack {
    void operator()(void* block) const { raw_allocator().free.status(block); }
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };

  DLDevice device_;
  bool is_current_;
  std::unique_ptr<void, GiveBack> block_;
  std::unique_ptr<DLManagedTensorVersioned, GiveBack> tensor_;
};

using Operation = int (*)(void*, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result);

/// An operation's arguments, which point into Python's objects. A member that gives false declines
/// the call, or has set a Python error.
class TorchCall {
 public:
  bool add_arrays(PyObject* arrays) {
    for (std::ptrdiff_t i = 0, size = PyTuple_Size(arrays); i < size; ++i) {
      PyObject* array = PyTuple_GetItem(arrays, i);
      if ((array != kNone && !is_ordinary(array)) || !add_array(array)) return false;
    }
    return true;
  }

  /// A new tuple of `given`, which have been added, and of what the later `makers` make. Or null.
  PyObject* add_results(PyObject* given, PyObject* makers) {
    const std::ptrdiff_t given_count = PyTuple_Size(given);
    const std::ptrdiff_t count = PyTuple_Size(makers);
    if (count <= given_count) return Py_NewRef(given);
    PyObject* results = PyTuple_New(count);
    for (std::ptrdiff_t i = 0; results != nullptr && i < count; ++i) {
      PyObject* item = PyTuple_GetItem(i < given_count ? given : makers, i);
      item = i < given_count || item == kNone ? Py_NewRef(item) : PyObject_CallNoArgs(item);
      PyTuple_SetItem(results, i, item);
      if (item == nullptr || (i >= given_count && !add_array(item))) {
        Py_DecRef(results);
        return nullptr;
      }
    }
    return results;
  }

  bool add_scalars(PyObject* scalars) {
    for (std::ptrdiff_t i = 0, size = PyTuple_Size(scalars); i < size; ++i) {
      if (!add_scalar(PyTuple_GetItem(scalars, i))) return false;
    }
    return true;
  }

  /// Runs without the GIL, on the current stream of the first card that holds an array.
  bool run(Operation operation, bool on_current_card) {
    void* stream = nullptr;
    if (device_.device_type == kDLCUDA &&
        torch.exchange->current_work_stream(kDLCUDA, device_.device_id, &stream) != 0) {
      return false;
    }
    values_[0] = from_integer(reinterpret_cast<std::intptr_t>(stream));
    TVMFFIAny missing_bytes{};
    int status = 0;
    PyThreadState* thread = PyEval_SaveThread();
    {
      Scratch scratch(device_, on_current_card);
      values_[1] = pointer(kTVMFFIOpaquePtr, static_cast<WorkspaceLender*>(&scratch));
      status = operation(nullptr, values_.data(), count_, &missing_bytes);
    }
    PyEval_RestoreThread(thread);
    if (status != 0) PyObject_CallNoArgs(torch.raise_pending);
    return status == 0 && missing_bytes.v_int64 == 0;
  }

 private:
  /// After the stream and the workspace.
  static constexpr int kFirstInput = 2;
  static constexpr int kMaxValues = 128;

  static TVMFFIAny pointer(TVMFFITypeIndex type, const void* address) {
    TVMFFIAny value{};
    value.type_index = type;
    value.v_ptr = const_cast<void*>(address);
    return value;
  }

  bool add(const TVMFFIAny& value) {
    if (count_ == kMaxValues) return false;
    values_[count_++] = value;
    return true;
  }

  bool add_array(PyObject* array) {
    if (array == kNone) return add({});
    DLTensor* tensor = tensors_.data() + count_;
    if (!add(pointer(kTVMFFIDLTensorPtr, tensor))) return false;
    if (torch.exchange->dltensor_from_py_object_no_sync(array, tensor) != 0) {
      PyErr_Clear();
      return false;
    }
    if (device_.device_type != kDLCUDA) device_ = tensor->device;
    return true;
  }

  bool add_scalar(PyObject* scalar) {
    TVMFFIAny value{};
    if (scalar == kNone) return add(value);
    if (scalar == kTrue || scalar == kFalse) {
      value.type_index = kTVMFFIBool;
      value.v_int64 = scalar == kTrue ? 1 : 0;
      return add(value);
    }
    const PyObject* type = identity(PyObject_Type(scalar));
    if (type == &PyLong_Type) {
      int overflow = 0;
      return add(from_integer(PyLong_AsLongLongAndOverflow(scalar, &overflow))) && overflow == 0;
    }
    if (type == &PyFloat_Type) return add(from_real(PyFloat_AsDouble(scalar)));
    const char* text = type == &PyUnicode_Type ? PyUnicode_AsUTF8AndSize(scalar, nullptr) : nullptr;
    return text != nullptr && add(pointer(kTVMFFIRawStr, text));
  }

  DLDevice device_{kDLCPU, 0};
  int count_ = kFirstInput;
  std::array<TVMFFIAny, kMaxValues> values_;
  std::array<DLTensor, kMaxValues> tensors_;
};

/// `torch_kind._call_directly`, which says what it takes.
PyObject* call_directly(PyObject* /*self*/, PyObject* const* arguments, std::ptrdiff_t /*count*/) {
  const auto operation = reinterpret_cast<Operation>(PyLong_AsVoidPtr(arguments[0]));
  PyObject* inputs = arguments[1];
  PyObject* given = arguments[2];
  PyObject* makers = arguments[3];
  PyObject* scalars = arguments[4];
  const bool on_current_card = PyTuple_Size(makers) > 0;  // They serve no other.
  TorchCall call;
  if (torch.exchange != nullptr && call.add_arrays(inputs) && call.add_arrays(given)) {
    PyObject* results = call.add_results(given, makers);
    if (results != nullptr && call.add_scalars(scalars) && call.run(operation, on_current_card)) {
      return results;
    }
    Py_DecRef(results);
  }
  return PyErr_Occurred() != nullptr ? nullptr : Py_NewRef(kNone);
}

const DLPackExchangeAPI* usable_exchange(PyObject* capsule) {
  const auto* api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  PyErr_Clear();
  const bool usable = api != nullptr && api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

}  // namespace

/// Has tvm_ffi raise the error that an operation has left on this thread.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_raise_pending(void*, const TVMFFIAny*, std::int32_t,
                                                          TVMFFIAny*) {
  return -1;
}

/// For ctypes, with the GIL.
extern "C" TVM_FFI_DLL_EXPORT PyObject* sparsetile_make_torch_call(
    PyObject* exchange, PyObject* tensor_type, PyObject* parameter_type, PyObject* is_neg,
    PyObject* is_grad_enabled, PyObject* raise_pending) {
  static PyMethodDef definition{"call_directly", call_directly, PyMethodDef::kFastCall, nullptr};
  torch = {usable_exchange(exchange),
           Py_NewRef(tensor_type),
           Py_NewRef(parameter_type),
           Py_NewRef(is_neg),
           Py_NewRef(is_grad_enabled),
           Py_NewRef(raise_pending),
           PyUnicode_InternFromString("requires_grad")};
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

}  // namespace sparsetile::python
