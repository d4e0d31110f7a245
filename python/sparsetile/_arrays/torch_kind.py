"""PyTorch's tensors in eager calls, which bypass torch.library: it costs more than all the rest."""

from functools import cache, lru_cache
from itertools import starmap
from math import prod
from typing import Any, get_args

import torch
import tvm_ffi

from sparsetile._arrays import NESTED
from sparsetile._arrays.kind import Kind, unreadable
from sparsetile._native import library
from sparsetile._operation import Array, Arrays, Operation, Scalars, Shape, TypeName

NO_GRADIENTS = (
    "requires a gradient, expected none: there is no backward pass, so use torch.no_grad() or "
    "detach()"
)

_TYPES = {name: getattr(torch, name) for name in get_args(TypeName)}
_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_mark_modified = torch.autograd.graph.increment_version
_count_modes = torch._C._len_torch_dispatch_stack


@cache
def _function(name: str) -> Any:
    return getattr(library, name)


@lru_cache(maxsize=1024)
def _recipe(
    operation: Operation, device: Any, dtype: Any, shape: Shape, width: int
) -> tuple[Any, ...]:
    """What `TorchKind.call` needs for a first input of this sort.

    Results come from the allocator of Inductor's generated code, which takes a third of the time
    of `new_empty`, as it skips the dispatcher. It serves only the current card.
    """
    allocator = f"_empty_strided_{device.type}" if device.type in ("cpu", "cuda") else ""
    layouts = [
        (sizes, _row_major(sizes), _TYPES[name] if name else dtype)
        for sizes, name in operation.layouts(tuple(map(int, shape)), width)
    ]
    return (
        _function(operation.name),
        getattr(torch._C._dynamo.guards, allocator, None),
        device.index if device.type == "cuda" else None,
        layouts,
        (None,) * (len(operation.result_names) - len(layouts)),
    )


def _row_major(shape: Shape) -> Shape:
    return tuple(prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _are_ordinary(arrays: Arrays) -> bool:
    """Whether the binding may take them as they are."""
    for array in arrays:
        if array is not None and (
            type(array) not in _ORDINARY
            or (array.requires_grad and torch.is_grad_enabled())
            or array.is_neg()
        ):
            return False
    return True


def _ran_directly(
    function: Any, inputs: Arrays, results: Arrays, scalars: Scalars, out: Array | None
) -> bool:
    """The short way, in which the binding asks PyTorch for the stream and the workspace.

    It fails if a tensor is not exported or the memory is lacking. The long way then says which.
    """
    try:
        if function(None, None, *inputs, *results, *scalars):
            return False
    except (BufferError, RuntimeError):
        return False
    if out is not None:
        _mark_modified(out)
    return True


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
        if _are_ordinary(inputs if out is None else (*inputs, out)) and not _count_modes():
            first: Array = inputs[0]
            function, allocate, card, layouts, absent = _recipe(
                operation, first.device, first.dtype, first.shape, width
            )
            if allocate and (card is None or card == torch._C._cuda_getDevice()):
                if out is None:
                    results = (*starmap(allocate, layouts), *absent)
                else:
                    results = (out, *starmap(allocate, layouts[1:]), *absent)
                if _ran_directly(function, inputs, results, scalars, out):
                    return results
                del results
        return super().call(operation, inputs, out, width, scalars)

    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        out = results[0] if results else None  # The only result that a caller can give.
        if _are_ordinary((*inputs, out)) and _ran_directly(
            _function(operation.name), inputs, results, scalars, out
        ):
            return

        if any(map(_holds_no_data, inputs + results)):
            from sparsetile._arrays.torch_ops import KIND as TRACED

            TRACED.run(operation, inputs, results, scalars)
        else:
            super().run(operation, inputs, results, scalars)


KIND = TorchKind()
