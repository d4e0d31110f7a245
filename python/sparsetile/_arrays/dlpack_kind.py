"""Arrays of any other library, known only through DLPack."""

import ctypes
import sys
from typing import Any

import numpy as np
import tvm_ffi

from sparsetile._arrays.kind import Kind, read_only, unreadable
from sparsetile._errors import Unsupported
from sparsetile._operation import Array, Shape, TypeName

_LEGACY_DEFAULT_STREAM = 1  # DLPack does not accept 0 for it.
_VERSIONED = b"dltensor_versioned"
_FLAGS_OFFSET = 24  # In DLManagedTensorVersioned; the lowest bit means read-only.
_CAPSULE_ARGUMENTS = (ctypes.py_object, ctypes.c_char_p)
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_ARGUMENTS)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_ARGUMENTS)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _is_read_only(capsule: Any) -> bool:
    if not _capsule_is(capsule, _VERSIONED):
        return False
    flags = ctypes.c_uint64.from_address(_capsule_address(capsule, _VERSIONED) + _FLAGS_OFFSET)
    return bool(flags.value & 1)


class DLPackKind(Kind):
    has_views = False

    def shape(self, array: Array) -> Shape:
        return self._describe(array)[0]

    def empty(self, like: Array, shape: Shape, dtype: TypeName | None = None) -> Array:
        """By the array API if `like` has it, or else imported by its library from a stand-in."""
        if hasattr(like, "__array_namespace__"):
            api = like.__array_namespace__()
            element = getattr(api, dtype, None) if dtype else like.dtype
            if element is not None:
                return api.empty(shape, dtype=element, device=like.device)
        stand_in = self._stand_in(like, shape, dtype)
        package = sys.modules.get(type(like).__module__.partition(".")[0])
        from_dlpack = getattr(package, "from_dlpack", None)
        return from_dlpack(stand_in) if from_dlpack else stand_in

    def export(self, array: Array, written: bool, stream: int) -> Any:
        on_card = self.card(array) is not None
        options = {"stream": stream or _LEGACY_DEFAULT_STREAM} if on_card else {}
        try:
            try:
                capsule = array.__dlpack__(max_version=(1, 0), **options)
            except TypeError:  # A producer from before DLPack 1.0.
                capsule = array.__dlpack__(**options)
        except (BufferError, RuntimeError) as error:
            raise unreadable(error) from None
        if written and _is_read_only(capsule):
            raise read_only()
        return tvm_ffi.from_dlpack(capsule)

    def _describe(self, first: Array) -> tuple[Shape, str]:
        """The shape and the type's name."""
        try:
            tensor = self.export(first, False, 0)
        except BufferError:
            return (), "float32"  # The call meets the same error, and has the names to report it.
        return tuple(tensor.shape), str(tensor.dtype)

    def _stand_in(self, like: Array, shape: Shape, dtype: TypeName | None) -> Array:
        like_type = self._describe(like)[1]
        card = self.card(like)
        needs_ml_dtypes = {"bfloat16", "float8_e4m3fn"} & {like_type, dtype}
        if card is None and like_type in np.sctypeDict and not needs_ml_dtypes:
            return np.empty(shape, dtype or like_type)
        torch = sys.modules.get("torch")  # tvm_ffi has imported it, if it is installed.
        if torch is None or not hasattr(torch, like_type):
            raise Unsupported(
                f"sparsetile: {dtype or like_type} results for a {like_type} {type(like).__name__} "
                "need PyTorch or the array API to allocate them"
            )
        device = "cpu" if card is None else f"cuda:{card}"
        return torch.empty(shape, dtype=getattr(torch, dtype or like_type), device=device)


KIND = DLPackKind()
