"""PyTorch's tensors in eager calls, which bypass torch.library: it costs more than all the rest."""

from functools import cache
from typing import Any, get_args

import torch
import tvm_ffi

from sparsetile._arrays import NESTED
from sparsetile._arrays.kind import Kind, Shape, TypeName, unreadable
from sparsetile._native import library
from sparsetile._operation import Array, Arrays, Operation, Scalars

NO_GRADIENTS = (
    "requires a gradient, expected none: there is no backward pass, so use torch.no_grad() or "
    "detach()"
)

_TYPES = {name: getattr(torch, name) for name in get_args(TypeName)}
_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_mark_modified = torch.autograd.graph.increment_version


@cache
def _function(name: str) -> Any:
    return getattr(library, name)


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

    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        out = results[0] if results else None  # The only result that a caller can give.
        for array in (*inputs, out):
            if array is not None and (
                type(array) not in _ORDINARY
                or (array.requires_grad and torch.is_grad_enabled())
                or array.is_neg()
            ):
                break
        else:
            # The binding takes the stream and the workspace from PyTorch itself.
            try:
                done = not _function(operation.name)(None, None, *inputs, *results, *scalars)
            except (BufferError, RuntimeError):
                done = False  # A tensor was not exported. The long way says which.
            if done:
                if out is not None:
                    _mark_modified(out)
                return

        if any(map(_holds_no_data, inputs + results)):
            from sparsetile._arrays.torch_ops import KIND as TRACED

            TRACED.run(operation, inputs, results, scalars)
        else:
            super().run(operation, inputs, results, scalars)


KIND = TorchKind()
