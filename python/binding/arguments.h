#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "core/checks.h"
#include "sparsetile/tensor.h"

namespace sparsetile::python {

struct ReleaseObject {
  void operator()(TVMFFIObjectHandle object) const { TVMFFIObjectDecRef(object); }
};
using Object = std::unique_ptr<void, ReleaseObject>;

inline void* address_of(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

/// The arguments of a call from Python, read in order. A name is for the error message.
class Arguments {
 public:
  Arguments(std::string_view operation, std::span<const TVMFFIAny> values)
      : check_(operation), values_(values) {}

  std::size_t remaining() const { return values_.size(); }

  /// Passes over the next argument if it is None.
  bool skip_none();

  /// Takes the next argument if it is an address. Else gives null.
  void* optional_pointer();

  std::int64_t integer(std::string_view name);
  double real(std::string_view name);
  bool boolean(std::string_view name);
  std::string_view text(std::string_view name);
  DLDataType dtype(std::string_view name);
  const DLTensor& dl_tensor(const Argument& name);
  Tensor tensor(const Argument& name);
  std::optional<Tensor> optional_tensor(const Argument& name);

  const Checks& check() const { return check_; }

 private:
  const TVMFFIAny& next();
  const TVMFFIAny& next(std::string_view name, TVMFFITypeIndex type, std::string_view expected);

  Checks check_;
  std::span<const TVMFFIAny> values_;
};

TVMFFIAny from_integer(std::int64_t value);
TVMFFIAny from_real(double value);
TVMFFIAny from_text(std::string_view text);

/// Runs `body`, and turns an exception into the Python error of the same name.
int guarded_call(TVMFFIAny (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept;

}  // namespace sparsetile::python

/// Makes `TVMFFIAny body(Arguments&)` a function of the module that Python loads.
#define SPARSETILE_EXPORT_TO_PYTHON(name, body)                                            \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values,       \
                                                     int32_t count, TVMFFIAny* result) {   \
    return guarded_call(body, {#name, {values, static_cast<std::size_t>(count)}}, result); \
  }
