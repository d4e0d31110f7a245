// What Python calls besides the operations.

#include "sparsetile/runtime.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "arguments.h"
#include "gpu/memory.h"

namespace sparsetile {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CpuInfo, threads, simd_target)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CardInfo, name, architecture, multiprocessors, memory_bytes,
                                   supported, path, planned_architecture, forced)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CudaInfo, available, reason, driver_version, nvrtc_version,
                                   nvrtc_path, cache_dir, cards)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Info, cpu, cuda)

namespace python {
namespace {

int small_integer(Arguments& arguments, std::string_view name) {
  const std::int64_t value = arguments.integer(name);
  if (!std::in_range<int>(value)) {
    arguments.check().fail("{} is {}, expected at most 32 bits", name, value);
  }
  return static_cast<int>(value);
}

TVMFFIAny call_info(Arguments& /*arguments*/) {
  // A path may hold bytes that are not UTF-8.
  constexpr auto kOnBadText = nlohmann::json::error_handler_t::replace;
  return from_text(nlohmann::json(info()).dump(-1, ' ', false, kOnBadText));
}

TVMFFIAny call_set_threads(Arguments& arguments) {
  set_threads(small_integer(arguments, "the count"));
  return {};
}

TVMFFIAny call_precompile(Arguments& arguments) {
  return from_integer(precompile(arguments.text("architecture")));
}

TVMFFIAny call_synchronize(Arguments& arguments) {
  const int device = small_integer(arguments, "device");
  gpu::synchronize(device, reinterpret_cast<void*>(arguments.integer("stream")));
  return {};
}

struct View {
  DLManagedTensor managed{};
  std::vector<std::int64_t> shape_and_strides;
};

/// (address, type, device type, device index, shape..., strides...) as a tensor that owns no data.
TVMFFIAny call_view(Arguments& arguments) {
  auto view = std::make_unique<View>();
  DLTensor& tensor = view->managed.dl_tensor;
  tensor.data = reinterpret_cast<void*>(arguments.integer("address"));
  tensor.dtype = arguments.dtype("dtype");
  tensor.device.device_type = static_cast<DLDeviceType>(small_integer(arguments, "device type"));
  tensor.device.device_id = small_integer(arguments, "device");
  tensor.ndim = static_cast<int>(arguments.remaining() / 2);
  view->shape_and_strides.resize(arguments.remaining());
  for (std::int64_t& value : view->shape_and_strides) value = arguments.integer("extent");
  tensor.shape = view->shape_and_strides.data();
  tensor.strides = tensor.shape + tensor.ndim;
  view->managed.manager_ctx = view.get();
  view->managed.deleter = [](DLManagedTensor* self) {
    delete static_cast<View*>(self->manager_ctx);
  };

  TVMFFIAny result{};
  if (TVMFFITensorFromDLPack(&view.release()->managed, 0, 0, &result.v_ptr) != 0) {
    throw std::bad_alloc();
  }
  result.type_index = kTVMFFITensor;
  return result;
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(info, call_info)
SPARSETILE_EXPORT_TO_PYTHON(set_threads, call_set_threads)
SPARSETILE_EXPORT_TO_PYTHON(precompile, call_precompile)
SPARSETILE_EXPORT_TO_PYTHON(synchronize, call_synchronize)
SPARSETILE_EXPORT_TO_PYTHON(view, call_view)

}  // namespace python
}  // namespace sparsetile
