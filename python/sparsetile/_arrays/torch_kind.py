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
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_mark_modified = torch.autograd.graph.increment_version
_count_modes = torch._C._len_torch_dispatch_stack
_binding = ctypes.PyDLL(PATH)


def _make_direct_call() -> Any:
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    parts = exchange, *_ORDINARY, torch.Tensor.is_neg, torch.is_grad_enabled, library.raise_pending
    make = _binding.sparsetile_make_torch_call
    make.restype = ctypes.py_object
    return make(*map(ctypes.py_object, parts))


# The short way, in which the binding asks PyTorch for the stream and the workspace. It takes an
# operation's address, its inputs, its first results, makers for the rest, and its scalars, and
# gives all the results. It gives None, having done nothing, for a subclass, a negated view, a
# tensor that needs a gradient or is not exported, and for lack of scratch. The long way serves
# those, or says why not.
_call_directly: Callable[[int, Arrays, Arrays, _Makers, Scalars], Arrays | None] = (
    _make_direct_call()
)


@cache
def _address(name: str) -> int:
    return ctypes.cast(_binding[f"__tvm_ffi_{name}"], ctypes.c_void_p).value or 0


@lru_cache(maxsize=1024)
def _recipe(
    operation: Operation, device: Any, dtype: Any, shape: Shape, width: int
) -> tuple[int, int | None, _Makers]:
    """The operation's address, the card, and the makers if any, for a first input of this sort.

    Results come from the allocator of Inductor's generated code, which takes a third of the time
    of `new_empty`, as it skips the dispatcher.
    """
    allocator = f"_empty_strided_{device.type}" if device.type in ("cpu", "cuda") else ""
    makers: _Makers = ()
    if allocate := getattr(torch._C._dynamo.guards, allocator, None):
        makers = tuple(
            partial(allocate, sizes, _row_major(sizes), _TYPES[name] if name else dtype)
            for sizes, name in operation.layouts(tuple(map(int, shape)), width)
        )
        makers += (None,) * (len(operation.result_names) - len(makers))
    return _address(operation.name), device.index if device.type == "cuda" else None, makers


def _row_major(shape: Shape) -> Shape:
    return tuple(prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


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
        first: Array = inputs[0]
        if type(first) in _ORDINARY and not _count_modes():
            address, card, makers = _recipe(
                operation, first.device, first.dtype, first.shape, width
            )
            if makers and (card is None or card == torch._C._cuda_getDevice()):
                given = () if out is None else (out,)
                if results := _call_directly(address, inputs, given, makers, scalars):
                    if given:
                        _mark_modified(out)
                    return results
        return super().call(operation, inputs, out, width, scalars)

    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        if _call_directly(_address(operation.name), inputs, results, (), scalars) is not None:
            if results and results[0] is not None:  # The only result that a caller can give.
                _mark_modified(results[0])
            return

        if any(map(_holds_no_data, inputs + results)):
            from sparsetile._arrays.torch_ops import KIND as TRACED

            TRACED.run(operation, inputs, results, scalars)
        else:
            super().run(operation, inputs, results, scalars)


KIND = TorchKind()
