"""Mask functions with `&` and `|`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]


class Mask:
    """A function of `(b, h, q, kv)` that has the operators `&` and `|`."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, b: Any, h: Any, q: Any, kv: Any) -> Any:
        return self.function(b, h, q, kv)

    def __and__(self, other: Function) -> Mask:
        own = self.function
        return Mask(lambda b, h, q, kv: own(b, h, q, kv) & other(b, h, q, kv))

    def __or__(self, other: Function) -> Mask:
        own = self.function
        return Mask(lambda b, h, q, kv: own(b, h, q, kv) | other(b, h, q, kv))

    __rand__ = __and__
    __ror__ = __or__


class ReadyMask(Mask):
    """One of `st.masks`. What `original` captures is never rebound, so it keeps its program."""

    def __init__(self, function: Function) -> None:
        self.function = self.original = function
        self.program: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy shares the function's tables, so it must not copy those of the program."""
        return vars(self) | {"program": None}
