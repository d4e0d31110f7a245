"""CuPy's arrays."""

from typing import Any

import cupy

from sparsetile._arrays.kind import CUDA, Kind, numpy_type
from sparsetile._arrays.strided import export_strided
from sparsetile._operation import Array, Shape, TypeName


class CupyKind(Kind):
    def empty(self, like: Array, shape: Shape, dtype: TypeName | None = None) -> Array:
        with cupy.cuda.Device(self.card(like)):
            return cupy.empty(shape, numpy_type(dtype) if dtype else like.dtype)

    def export(self, array: Array, written: bool, stream: int) -> Any:
        return export_strided(array, array.data.ptr, CUDA, self.card(array))

    def card(self, array: Array) -> int:
        return int(array.data.device_id)

    def current_stream(self, card: int) -> int:
        with cupy.cuda.Device(card):
            return int(cupy.cuda.get_current_stream().ptr)

    def hold_back(self, stream: int, card: int) -> None:
        with cupy.cuda.Device(card):
            event = cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))
            cupy.cuda.runtime.streamWaitEvent(stream, event.ptr)


KIND = CupyKind()
