"""NumPy's arrays."""

from typing import Any

import numpy as np

from sparsetile._arrays.kind import CPU, Kind, numpy_type, read_only
from sparsetile._arrays.strided import export_strided
from sparsetile._operation import Array, Shape, TypeName


def _native_type(array: Array) -> Any:
    return array.dtype if array.dtype.isnative else np.dtype(array.dtype.type)


def _bits(array: Array) -> Array:
    """An integer view in the same byte order, as ml_dtypes' own casts ignore that order."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))


def _copy(target: Array, source: Array) -> None:
    if target.dtype.name == "bfloat16":
        target, source = _bits(target), _bits(source)
    np.copyto(target, source)


class NumpyKind(Kind):
    def empty(self, like: Array, shape: Shape, dtype: TypeName | None = None) -> Array:
        return np.empty(shape, numpy_type(dtype) if dtype else _native_type(like))

    def stage(self, array: Array, written: bool) -> Array:
        if written and not array.flags.writeable:
            raise read_only()
        if array.flags.aligned and array.dtype.isnative:
            return array
        staged = self.empty(array, array.shape)
        _copy(staged, array)
        return staged

    def export(self, array: Array, written: bool, stream: int) -> Any:
        return export_strided(array, array.ctypes.data, CPU, 0)

    def commit(self, array: Array, staged: Array) -> None:
        if staged is not array:
            _copy(array, staged)

    def card(self, array: Array) -> None:
        return None


KIND = NumpyKind()
