"""Finds all that a function's trace can depend on, so that a later call may skip the tracing."""

import dis
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice, takewhile
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from sparsetile._modules import loaded
from sparsetile._operation import Array
from sparsetile._scalars import is_instance
from sparsetile._tracing.combinable import Mask, ReadyMask
from sparsetile._tracing.values import Table

_PLAIN = frozenset({bool, int, float, str, type(None)})
# Their functions give the same steps every time.
_PURE_MODULES = frozenset({"_operator", "math", "numpy", "operator", "sparsetile", "torch"})
_PURE_TYPES = frozenset({("torch", "dtype"), ("torch", "device"), ("numpy", "ufunc")})
_MAX_ITEMS = 128


class UnknownCaptureError(Exception):
    """The function can reach something that may change unseen."""


# A captured variable by its cell's number or its global name, and the attributes read from it.
_Path: TypeAlias = tuple[int | str, tuple[str, ...]]


def _paths_in(code: CodeType, cells: tuple[str, ...]) -> Iterator[_Path]:
    instructions = list(dis.get_instructions(code))
    for position, load in enumerate(instructions):
        if load.opname == "IMPORT_NAME":
            raise UnknownCaptureError
        is_global = load.opname == "LOAD_GLOBAL"
        if is_global or (load.opname == "LOAD_DEREF" and load.argval in cells):
            following = takewhile(
                lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"),
                islice(instructions, position + 1, None),
            )
            variable = load.argval if is_global else cells.index(load.argval)
            yield variable, tuple(later.argval for later in following)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths_in(constant, cells)


@lru_cache(maxsize=1024)
def _paths(code: CodeType) -> tuple[_Path, ...]:
    return tuple(dict.fromkeys(_paths_in(code, code.co_freevars)))


def _is_pure(value: Any) -> bool:
    kind = type(value)
    if kind is ModuleType:
        return value.__name__.partition(".")[0] in _PURE_MODULES
    if kind is BuiltinFunctionType:
        return value.__module__ in _PURE_MODULES
    return (kind.__module__, kind.__name__) in _PURE_TYPES or is_instance(value, "numpy", "number")


class Captures:
    """Two functions with equal `key`s trace to the same steps, each over its own `arrays`.

    The key holds code, numbers, shapes and types, but no array: it keeps no memory alive.
    """

    def __init__(self, function: Any) -> None:
        self.key: list[Any] = []
        self.arrays: list[Array] = []
        torch = loaded("torch")
        self._tensors = (torch.Tensor, torch.nn.Parameter) if torch else ()
        self._visit(function)

    def _visit(self, value: Any, attributes: tuple[str, ...] = ()) -> None:
        """`attributes` is all that one use of `value` reads from it, if that is known."""
        key, kind = self.key, type(value)
        if kind in _PLAIN:
            key += (kind, value)
        elif kind in self._tensors:
            self._add_array(value)
        elif len(key) > _MAX_ITEMS:  # Also ends a cycle.
            raise UnknownCaptureError
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is Mask or kind is ReadyMask:
            self._visit(value.function)
        elif kind is Table and not any(value.indices):
            self._add_array(value.array)
        elif kind in (tuple, list, dict) and len(value) <= _MAX_ITEMS:
            key += (kind, len(value))
            for item in value.items() if kind is dict else value:
                self._visit(item)
        elif kind is partial:
            self._visit((value.func, value.args, value.keywords))
        elif _is_pure(value):
            key += (kind, value)
        elif attributes:
            self._visit(getattr(value, attributes[0]), attributes[1:])
        else:
            raise UnknownCaptureError

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.key.append(code)
        if function.__module__ == Table.__module__:  # st.where and its like
            return
        cells: Any = function.__closure__
        for variable, attributes in _paths(code):
            if isinstance(variable, int):
                self._visit(cells[variable].cell_contents, attributes)
            else:
                self._visit(function.__globals__.get(variable), attributes)
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            self._visit((function.__defaults__, function.__kwdefaults__, function.__dict__))

    def _add_array(self, array: Array) -> None:
        position = self.position(array)
        if position is None:
            self.arrays.append(array)
        self.key += (position, array.shape, getattr(array, "dtype", None))

    def position(self, array: Array) -> int | None:
        for position, known in enumerate(self.arrays):
            if known is array:
                return position
        return None
