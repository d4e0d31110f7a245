"""JAX's arrays. They name no stream, so a call waits for them and then for its own work."""

from typing import Any
from weakref import WeakValueDictionary

import jax
import tvm_ffi

from sparsetile._arrays.kind import Kind, read_only, unreadable
from sparsetile._operation import Array, Shape, TypeName


def _device(array: Array) -> Any:
    """One of the array's devices. `export` refuses an array that has several."""
    return next(iter(array.sharding.device_set))


class JaxKind(Kind):
    has_views = False

    def __init__(self) -> None:
        # JAX's arrays are immutable: only those that no caller has seen may be written.
        self._unseen: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def empty(self, like: Array, shape: Shape, dtype: TypeName | None = None) -> Array:
        with jax.ensure_compile_time_eval():
            array = jax.numpy.zeros(shape, dtype or like.dtype, device=_device(like))
        self._unseen[id(array)] = array
        return array

    def export(self, array: Array, written: bool, stream: int) -> Any:
        if written and self._unseen.pop(id(array), None) is None:
            raise read_only()
        try:
            return tvm_ffi.from_dlpack(array.block_until_ready().__dlpack__())
        except (BufferError, RuntimeError) as error:
            raise unreadable(error) from None

    def card(self, array: Array) -> int | None:
        device = _device(array)
        return int(device.local_hardware_id) if device.platform in ("gpu", "cuda") else None


KIND = JaxKind()
