"""Exports NumPy's and CuPy's arrays by address.

Their DLPack, depending on the version, refuses bfloat16 and read-only arrays or garbles negative
strides.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import tvm_ffi

from sparsetile._native import library
from sparsetile._operation import Array


@cache
def _binding_type(dtype: Any) -> Any:
    # tvm_ffi takes seconds to refuse a name, so it gets only those that look like its own.
    if dtype.name.startswith(("bool", "int", "uint", "float", "bfloat")):
        with suppress(ValueError):
            return tvm_ffi.dtype(dtype.name)
    raise BufferError(f"is {dtype}, expected floating-point numbers, integers or bools")


def export_strided(array: Array, address: int, device_type: int, device: int) -> Any:
    dtype = _binding_type(array.dtype)
    size = array.itemsize
    if any(step % size and n > 1 for step, n in zip(array.strides, array.shape, strict=True)):
        raise BufferError(f"has strides of {array.strides} bytes, expected multiples of {size}")
    strides = [step // size for step in array.strides]
    return library.view(address, dtype, device_type, device, *array.shape, *strides)
