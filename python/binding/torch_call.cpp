// Built-in functions of Python that do the work of `Kind.call` and `Kind.run` for ordinary PyTorch
// tensors. They read them in place, where tvm_ffi makes two objects on the heap for each.
//
// They decline a call, having done nothing, for a subclass, a negated view, a tensor that needs a
// gradient or is not exported, and for lack of scratch. Python then serves it or says why not.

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

/// What torch_kind.py hands over, by the same names. The process keeps it.
struct Torch {
  /// Null if this PyTorch has none.
  const DLPackExchangeAPI* exchange;
  PyObject *tensor_type, *parameter_type;
  PyObject *is_neg, *is_grad_enabled, *count_modes, *current_card, *mark_modified;
  PyObject *recipe, *raise_pending;
  PyObject *requires_grad_name, *dtype_name;
} torch;

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
/// None may live while the GIL is released: Python may end the thread when it asks for it again.
using Reference = std::unique_ptr<PyObject, DropReference>;

/// Drops a new reference, which may be null, and gives its address to compare.
const PyObject* identity(PyObject* reference) {
  Py_DecRef(reference);
  return reference;
}

/// Whether `function()` is `number`. Also false with a Python error set.
bool gives(PyObject* function, std::int64_t number) {
  const Reference result(PyObject_CallNoArgs(function));
  return result && PyLong_AsLongLong(result.get()) == number;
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

/// An operation's arguments, which point into Python's objects. A member that gives false or null
/// declines the call, or has set a Python error.
class TorchCall {
 public:
  bool add_arrays(PyObject* arrays) {
    for (std::ptrdiff_t i = 0, size = PyTuple_Size(arrays); i < size; ++i) {
      PyObject* array = PyTuple_GetItem(arrays, i);
      if ((array != kNone && !is_ordinary(array)) || !add_array(array)) return false;
    }
    return true;
  }

  /// Follows the inputs. Gives a new tuple of all results, which starts with `out` if it is given.
  PyObject* make_results(PyObject* operation, PyObject* first, PyObject* out, PyObject* width) {
    if (first == kNone || (out != kNone && !is_ordinary(out))) return nullptr;
    const Reference recipe = find_recipe(operation, first, width);
    if (!recipe || recipe.get() == kNone) return nullptr;
    choose(PyTuple_GetItem(recipe.get(), 0));
    PyObject* makers = PyTuple_GetItem(recipe.get(), 1);
    const std::ptrdiff_t count = PyTuple_Size(makers);
    Reference results(PyTuple_New(count));
    for (std::ptrdiff_t i = 0; results && i < count; ++i) {
      PyObject* maker = PyTuple_GetItem(makers, i);
      PyObject* result = i == 0 && out != kNone ? Py_NewRef(out)
                         : maker == kNone       ? Py_NewRef(kNone)
                                                : PyObject_CallNoArgs(maker);
      PyTuple_SetItem(results.get(), i, result);
      if (result == nullptr || !add_array(result)) return nullptr;
    }
    return results.release();
  }

  void choose(PyObject* address) {
    function_ = reinterpret_cast<Function>(PyLong_AsVoidPtr(address));
  }

  /// Runs without the GIL, on the current stream of the first card that holds an array.
  bool run(PyObject* scalars, PyObject* out) {
    for (std::ptrdiff_t i = 0, size = PyTuple_Size(scalars); i < size; ++i) {
      if (!add_scalar(PyTuple_GetItem(scalars, i))) return false;
    }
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
      Scratch scratch(device_, on_current_card_);
      values_[1] = pointer(kTVMFFIOpaquePtr, static_cast<WorkspaceLender*>(&scratch));
      status = function_(nullptr, values_.data(), count_, &missing_bytes);
    }
    PyEval_RestoreThread(thread);
    if (status != 0) PyObject_CallNoArgs(torch.raise_pending);
    if (status != 0 || missing_bytes.v_int64 != 0) return false;
    return out == kNone ||
           identity(PyObject_CallFunctionObjArgs(torch.mark_modified, out, nullptr)) != nullptr;
  }

 private:
  using Function = int (*)(void*, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result);

  /// After the stream and the workspace.
  static constexpr int kFirstInput = 2;
  static constexpr int kMaxValues = 128;

  /// Its makers bypass dispatch modes, and serve only the CPU and the current card.
  Reference find_recipe(PyObject* operation, PyObject* first, PyObject* width) {
    const DLTensor& tensor = tensors_[kFirstInput];
    on_current_card_ =
        tensor.device.device_type == kDLCUDA && gives(torch.current_card, tensor.device.device_id);
    if (!on_current_card_ && tensor.device.device_type != kDLCPU) return nullptr;
    if (identity(PyObject_Type(width)) != &PyLong_Type || !gives(torch.count_modes, 0)) {
      return nullptr;
    }
    const Reference dtype(PyObject_GetAttr(first, torch.dtype_name));
    const Reference shape(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(tensor.shape),
                                                    tensor.ndim * sizeof(*tensor.shape)));
    if (!dtype || !shape) return nullptr;
    return Reference(PyObject_CallFunctionObjArgs(torch.recipe, operation,
                                                  on_current_card_ ? kTrue : kFalse, dtype.get(),
                                                  shape.get(), width, nullptr));
  }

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

  Function function_ = nullptr;
  DLDevice device_{kDLCPU, 0};
  /// Known only where results were made.
  bool on_current_card_ = false;
  int count_ = kFirstInput;
  std::array<TVMFFIAny, kMaxValues> values_;
  std::array<DLTensor, kMaxValues> tensors_;
};

PyObject* declined() { return PyErr_Occurred() != nullptr ? nullptr : Py_NewRef(kNone); }

/// Takes (operation, inputs, out, width, scalars), and gives the results or None.
PyObject* call_directly(PyObject* /*self*/, PyObject* const* arguments, std::ptrdiff_t /*count*/) {
  PyObject* inputs = arguments[1];
  PyObject* out = arguments[2];
  TorchCall call;
  if (torch.exchange == nullptr || !call.add_arrays(inputs)) return declined();
  PyObject* results =
      call.make_results(arguments[0], PyTuple_GetItem(inputs, 0), out, arguments[3]);
  if (results != nullptr && call.run(arguments[4], out)) return results;
  Py_DecRef(results);
  return declined();
}

/// Takes (the operation's address, inputs, results, scalars), and gives True or None.
PyObject* run_directly(PyObject* /*self*/, PyObject* const* arguments, std::ptrdiff_t /*count*/) {
  PyObject* results = arguments[2];
  // The only result that a caller can give.
  PyObject* out = PyTuple_Size(results) > 0 ? PyTuple_GetItem(results, 0) : kNone;
  TorchCall call;
  call.choose(arguments[0]);
  const bool ran = torch.exchange != nullptr && call.add_arrays(arguments[1]) &&
                   call.add_arrays(results) && call.run(arguments[3], out);
  return ran ? Py_NewRef(kTrue) : declined();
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

/// For ctypes, with the GIL: gives the two functions for a dictionary of `Torch`'s members.
extern "C" TVM_FFI_DLL_EXPORT PyObject* sparsetile_torch_functions(PyObject* parts) {
  static PyMethodDef call{"call_directly", call_directly, PyMethodDef::kFastCall, nullptr};
  static PyMethodDef run{"run_directly", run_directly, PyMethodDef::kFastCall, nullptr};
  const auto part = [&](const char* name) { return PyMapping_GetItemString(parts, name); };
  torch = {.exchange = usable_exchange(part("exchange")),
           .tensor_type = part("tensor_type"),
           .parameter_type = part("parameter_type"),
           .is_neg = part("is_neg"),
           .is_grad_enabled = part("is_grad_enabled"),
           .count_modes = part("count_modes"),
           .current_card = part("current_card"),
           .mark_modified = part("mark_modified"),
           .recipe = part("recipe"),
           .raise_pending = part("raise_pending"),
           .requires_grad_name = PyUnicode_InternFromString("requires_grad"),
           .dtype_name = PyUnicode_InternFromString("dtype")};
  return Py_BuildValue("NN", PyCFunction_NewEx(&call, nullptr, nullptr),
                       PyCFunction_NewEx(&run, nullptr, nullptr));
}

}  // namespace sparsetile::python
