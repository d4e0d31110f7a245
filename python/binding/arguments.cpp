#include "arguments.h"

#include <new>
#include <string>

namespace sparsetile::python {
namespace {

TVMFFIByteArray as_bytes(std::string_view text) { return {text.data(), text.size()}; }

std::string_view as_text(const TVMFFIAny& value) {
  const TVMFFIByteArray bytes = value.type_index == kTVMFFISmallStr
                                    ? TVMFFISmallBytesGetContentByteArray(&value)
                                    : *TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return {bytes.data, bytes.size};
}

std::string type_name(DLDataType type) {
  TVMFFIAny name{};
  if (TVMFFIDataTypeToString(&type, &name) != 0) return fmt::format("code {}", type.code);
  const Object owner(name.type_index == kTVMFFIStr ? name.v_obj : nullptr);
  return std::string(as_text(name));
}

std::optional<DType> to_dtype(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
  if (type.code == kDLInt && type.bits == 64) return DType::kInt64;
  if (type.code == kDLFloat8_e4m3fn && type.bits == 8) return DType::kFloat8E4M3;
  if (type.code == kDLUInt && type.bits == 8) return DType::kUInt8;
  if (type.code == kDLInt && type.bits == 8) return DType::kInt8;
  if (type.code == kDLInt && type.bits == 16) return DType::kInt16;
  if (type.code == kDLFloat && type.bits == 64) return DType::kFloat64;
  if (type.code == kDLBool && type.bits == 8) return DType::kBool;
  return std::nullopt;
}

std::optional<Device> to_device(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return Device{};
    case kDLCUDA:
    case kDLCUDAManaged:
      return Device{DeviceType::kCuda, device.device_id};
    default:
      return std::nullopt;
  }
}

/// Leaves out the C++ backtrace, which is slow to make and says nothing to the caller.
int raise(std::string_view kind, std::string_view message) {
  const TVMFFIByteArray parts[] = {as_bytes(kind), as_bytes(message), as_bytes("")};
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&parts[0], &parts[1], &parts[2], &error) == 0) {
    TVMFFIErrorSetRaised(Object(error).get());
  }
  return -1;
}

}  // namespace

const TVMFFIAny& Arguments::next() {
  if (values_.empty()) check_.fail("the binding got too few arguments");
  const TVMFFIAny& value = values_.front();
  values_ = values_.subspan(1);
  return value;
}

const TVMFFIAny& Arguments::next(std::string_view name, TVMFFITypeIndex type,
                                 std::string_view expected) {
  const TVMFFIAny& value = next();
  if (value.type_index != type) check_.fail("{} is not {}", name, expected);
  return value;
}

bool Arguments::skip_none() {
  if (values_.empty() || values_.front().type_index != kTVMFFINone) return false;
  next();
  return true;
}

void* Arguments::optional_pointer() {
  if (values_.empty() || values_.front().type_index != kTVMFFIOpaquePtr) return nullptr;
  return next().v_ptr;
}

std::int64_t Arguments::integer(std::string_view name) {
  return next(name, kTVMFFIInt, "an integer of at most 64 bits").v_int64;
}

double Arguments::real(std::string_view name) {
  return next(name, kTVMFFIFloat, "a float").v_float64;
}

bool Arguments::boolean(std::string_view name) {
  return next(name, kTVMFFIBool, "a bool").v_int64 != 0;
}

DLDataType Arguments::dtype(std::string_view name) {
  return next(name, kTVMFFIDataType, "a type").v_dtype;
}

std::string_view Arguments::text(std::string_view name) {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index != kTVMFFISmallStr && value.type_index != kTVMFFIStr) {
    check_.fail("{} is not a string", name);
  }
  return as_text(value);
}

const DLTensor& Arguments::dl_tensor(const Argument& name) {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFIDLTensorPtr) return *static_cast<const DLTensor*>(value.v_ptr);
  if (value.type_index != kTVMFFITensor) {
    check_.fail("{} is missing, expected an array", to_string(name));
  }
  return *TVMFFITensorGetDLTensorPtr(value.v_obj);
}

Tensor Arguments::tensor(const Argument& name) {
  const DLTensor& source = dl_tensor(name);
  const std::optional<DType> dtype = to_dtype(source.dtype);
  if (!dtype) {
    check_.fail(
        "{} is {}, expected bfloat16, float16, float32 or float8_e4m3fn for numbers, int32 or "
        "int64 for integers, and uint8 for bytes",
        to_string(name), type_name(source.dtype));
  }
  const std::optional<Device> device = to_device(source.device);
  if (!device) {
    check_.fail<Unsupported>("{} is on a device of DLPack type {}, expected the CPU or CUDA",
                             to_string(name), static_cast<int>(source.device.device_type));
  }
  if (source.ndim > Dims::kMaxRank) {
    check_.fail("{} has {} dimensions, expected at most {}", to_string(name), source.ndim,
                Dims::kMaxRank);
  }
  const auto dims = [&](const std::int64_t* values) {
    return Dims(std::span(values, static_cast<std::size_t>(source.ndim)));
  };
  void* data = address_of(source);
  if (source.strides == nullptr) {
    return Tensor::contiguous(data, *dtype, dims(source.shape), *device);
  }
  return {data, *dtype, dims(source.shape), dims(source.strides), *device};
}

std::optional<Tensor> Arguments::optional_tensor(const Argument& name) {
  if (skip_none()) return std::nullopt;
  return tensor(name);
}

TVMFFIAny from_integer(std::int64_t value) {
  TVMFFIAny result{};
  result.type_index = kTVMFFIInt;
  result.v_int64 = value;
  return result;
}

TVMFFIAny from_real(double value) {
  TVMFFIAny result{};
  result.type_index = kTVMFFIFloat;
  result.v_float64 = value;
  return result;
}

TVMFFIAny from_text(std::string_view text) {
  const TVMFFIByteArray bytes = as_bytes(text);
  TVMFFIAny result{};
  if (TVMFFIStringFromByteArray(&bytes, &result) != 0) throw std::bad_alloc();
  return result;
}

int guarded_call(TVMFFIAny (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept {
  try {
    *result = body(arguments);
    return 0;
  } catch (const InvalidArgument& error) {
    return raise("sparsetile.InvalidArgument", error.what());
  } catch (const Unsupported& error) {
    return raise("sparsetile.Unsupported", error.what());
  } catch (const CacheFull& error) {
    return raise("sparsetile.CacheFull", error.what());
  } catch (const DeviceError& error) {
    return raise("sparsetile.DeviceError", error.what());
  } catch (const Timeout& error) {
    return raise("sparsetile.Timeout", error.what());
  } catch (const std::bad_alloc&) {
    return raise("MemoryError", "sparsetile ran out of host memory");
  } catch (const std::exception& error) {
    return raise("sparsetile.Error", error.what());
  }
}

}  // namespace sparsetile::python
