"""Mask functions with `&` and `|`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

Function: TypeAlias = Callable[..., Any]


class Mask:
    """A function of `(b, h, q, kv)` that has the operators `&` and `|`."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, b: Any, h: Any, q: Any, kv: Any) -> Any:
        return self.function(b, h, q, kv)

    def __and__(self, other: Function) -> Mask:
        kind, first, second = _parts(self, other)
        return kind(lambda b, h, q, kv: first(b, h, q, kv) & second(b, h, q, kv))

    def __or__(self, other: Function) -> Mask:
        kind, first, second = _parts(self, other)
        return kind(lambda b, h, q, kv: first(b, h, q, kv) | second(b, h, q, kv))

    __rand__ = __and__
    __ror__ = __or__


class ReadyMask(Mask):
    """Made of `st.masks` alone. What `original` captures is never rebound: its program is kept."""

    def __init__(self, function: Function) -> None:
        self.function = self.original = function
        self.program: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy shares the function's tables, so it must not copy those of the program."""
        return vars(self) | {"program": None}


def is_ready(function: Function) -> TypeGuard[ReadyMask]:
    return type(function) is ReadyMask and function.function is function.original


def _parts(first: Mask, second: Function) -> tuple[type[Mask], Function, Function]:
    """The class of their combination, and the two functions that it calls."""
    if is_ready(first) and is_ready(second):
        return ReadyMask, first.original, second.original
    return Mask, first.function, second
