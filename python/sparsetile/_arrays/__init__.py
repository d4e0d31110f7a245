"""Finds the adapter for an array. Each adapter is imported when its first array comes."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._modules import loaded
from sparsetile._operation import Array, Operation

if TYPE_CHECKING:
    from sparsetile._arrays.kind import Kind

_ARRAY_CLASSES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}

NESTED = "is a nested tensor, expected an ordinary one"

_kinds: dict[type, Kind] = {}


def _adapter_name(operation: str, name: str, array: Array) -> str:
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise Unsupported(f"{operation}: {name} is traced by JAX, expected a call outside jax.jit")
    for library, class_name in _ARRAY_CLASSES.items():
        if isinstance(array, getattr(sys.modules.get(library), class_name, ())):
            return library
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return "dlpack"
    raise wrong_type(operation, name, array, "an array that supports DLPack")


def kind_of(operation: str, name: str, array: Array) -> Kind:
    kind = _kinds.get(type(array))
    if kind is None:
        adapter = import_module(f"{__name__}.{_adapter_name(operation, name, array)}_kind")
        kind = _kinds[type(array)] = adapter.KIND
    return kind


def input_kind(operation: Operation, position: int, array: Array) -> Kind:
    """The adapter that gives an input's shape, also while PyTorch traces."""
    torch = loaded("torch")
    if torch and isinstance(array, torch.Tensor):
        if array.is_nested:
            raise InvalidArgument(f"{operation.name}: {operation.input_name(position)} {NESTED}")
        if torch.compiler.is_dynamo_compiling():
            # torch.compile carries out an import rather than tracing it, so this registers the ops.
            from sparsetile._arrays.torch_ops import KIND

            return KIND
    return _kinds.get(type(array)) or kind_of(operation.name, operation.input_name(position), array)


def first_kind(operation: Operation, first: Array) -> Kind:
    """The adapter that makes a call's results and runs it."""
    return input_kind(operation, 0, first)
