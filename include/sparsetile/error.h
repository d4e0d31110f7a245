#pragma once

#include <stdexcept>

#include "sparsetile/export.h"

namespace sparsetile {

/// The base of every error that the library throws. The message starts with the operation.
class SPARSETILE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument breaks the operation's contract. Nothing was written.
class SPARSETILE_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The call is well formed, but lies past a stated limit of this back end. Nothing was written.
class SPARSETILE_API Unsupported : public Error {
 public:
  using Error::Error;
};

/// A KV cache has no room for the request.
class SPARSETILE_API CacheFull : public Error {
 public:
  using Error::Error;
};

/// The GPU, its driver or the kernel compiler is missing or failed.
class SPARSETILE_API DeviceError : public Error {
 public:
  using Error::Error;
};

/// Another rank did not answer in time.
class SPARSETILE_API Timeout : public Error {
 public:
  using Error::Error;
};

}  // namespace sparsetile
