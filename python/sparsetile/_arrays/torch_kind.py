"""PyTorch's tensors in eager calls, which bypass torch.library: it costs more than all the rest."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, TypeAlias, get_args

import torch
import tvm_ffi

from sparsetile._arrays import NESTED
from sparsetile._arrays.kind import Kind, unreadable
from sparsetile._native import PATH, library
from sparsetile._operation import Array, Arrays, Operation, Scalars, Shape, TypeName

NO_GRADIENTS = (
    "requires a gradient, expected none: there is no backward pass, so use torch.no_grad() or "
    "detach()"
)

# For each result: what allocates it on the current card, or None to leave it out.
_Makers: TypeAlias = tuple[Callable[[], Array] | None, ...]

_TYPES = {name: getattr(torch, name) for name in get_args(TypeName)}
_mark_modified = torch.autograd.graph.increment_version
_binding = ctypes.PyDLL(PATH)


@cache
def _address(name: str) -> int:
    return ctypes.cast(_binding[f"__tvm_ffi_{name}"], ctypes.c_void_p).value or 0


@lru_cache(maxsize=1024)
def _recipe(
    operation: Operation, on_card: bool, dtype: Any, shape: bytes, width: int
) -> tuple[int, _Makers] | None:
    """The operation's address and its results, for a first input of this sort.

    Results come from the allocator of Inductor's generated code, which takes a third of the time
    of `new_empty`, as it skips the dispatcher.
    """
    allocator = "_empty_strided_cuda" if on_card else "_empty_strided_cpu"
    allocate = getattr(torch._C._dynamo.guards, allocator, None)
    if allocate is None:
        return None
    makers = [
        partial(allocate, sizes, _row_major(sizes), _TYPES[name] if name else dtype)
        for sizes, name in operation.layouts(tuple(memoryview(shape).cast("q")), width)
    ]
    absent = [None] * (len(operation.result_names) - len(makers))
    return _address(operation.name), (*makers, *absent)


def _row_major(shape: Shape) -> Shape:
    return tuple(prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _direct_functions() -> tuple[Callable[..., Arrays | None], Callable[..., bool | None]]:
    """The short ways of `call` and `run`, from torch_call.cpp. They give None to decline."""
    parts = {
        "exchange": getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        "tensor_type": torch.Tensor,
        "parameter_type": torch.nn.Parameter,
        "is_neg": torch.Tensor.is_neg,
        "is_grad_enabled": torch.is_grad_enabled,
        "count_modes": torch._C._len_torch_dispatch_stack,
        "current_card": getattr(torch._C, "_cuda_getDevice", None),
        "mark_modified": _mark_modified,
        "recipe": _recipe,
        "raise_pending": library.raise_pending,
    }
    _binding.sparsetile_torch_functions.restype = ctypes.py_object
    call, run = _binding.sparsetile_torch_functions(ctypes.py_object(parts))
    return call, run


_call_directly, _run_directly = _direct_functions()


def _holds_no_data(array: Array) -> bool:
    """Meta tensors, and subclasses that define their own operators, as fake tensors do."""
    if not isinstance(array, torch.Tensor) or array.is_nested:
        return False
    return array.is_meta or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class TorchKind(Kind):
    def empty(self, like: Array, shape: Shape, dtype: TypeName | None = None) -> Array:
        # Not through DLPack: record_stream ignores a tensor that comes that way. PyTorch parses
        # a size faster when it is named.
        if dtype is None:
            return like.new_empty(size=shape)
        return like.new_empty(size=shape, dtype=_TYPES[dtype])

    def stage(self, array: Array, written: bool) -> Array:
        if array.requires_grad and torch.is_grad_enabled():
            raise BufferError(NO_GRADIENTS)
        if array.is_nested:
            raise BufferError(NESTED)
        return array.resolve_neg()

    def export(self, array: Array, written: bool, stream: int) -> Any:
        if _holds_no_data(array):
            raise BufferError("holds no data of its own, expected an ordinary tensor")
        try:
            return tvm_ffi.from_dlpack(torch.utils.dlpack.to_dlpack(array))
        except (BufferError, RuntimeError) as error:
            raise unreadable(error) from None

    def commit(self, array: Array, staged: Array) -> None:
        if staged is not array:
            array.copy_(staged)
        _mark_modified(array)

    def card(self, array: Array) -> int | None:
        return int(array.get_device()) if array.is_cuda else None

    def current_stream(self, card: int) -> int:
        return int(torch.cuda.current_stream(card).cuda_stream)

    def hold_back(self, stream: int, card: int) -> None:
        waiting = (
            torch.cuda.ExternalStream(stream, card) if stream else torch.cuda.default_stream(card)
        )
        waiting.wait_stream(torch.cuda.current_stream(card))

    def call(
        self, operation: Operation, inputs: Arrays, out: Array | None, width: int, scalars: Scalars
    ) -> tuple[Any, ...]:
        results = _call_directly(operation, inputs, out, width, scalars)
        return results or super().call(operation, inputs, out, width, scalars)

    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        if _run_directly(_address(operation.name), inputs, results, scalars):
            return
        if any(map(_holds_no_data, inputs + results)):
            from sparsetile._arrays.torch_ops import KIND as TRACED

            TRACED.run(operation, inputs, results, scalars)
        else:
            super().run(operation, inputs, results, scalars)


KIND = TorchKind()
