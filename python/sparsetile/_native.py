"""Loads the C++ library. Imported at the first call, since tvm_ffi imports PyTorch if it can."""

import tvm_ffi

from sparsetile._errors import ERRORS
from sparsetile._runtime import packaged_file

for _error in ERRORS:
    tvm_ffi.register_error(f"sparsetile.{_error.__name__}", _error)

PATH = packaged_file("libsparsetile_python.so")
library = tvm_ffi.load_module(PATH)
