"""Objects of the library, and lists as its functions take them."""

from __future__ import annotations

import struct
from array import array
from functools import cache
from typing import Any

from sparsetile._arrays import first_kind
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._operation import Array, Operation


@cache
def native(name: str) -> Any:
    from sparsetile._native import library

    return getattr(library, name)


class Handle:
    """Keeps an object of the library alive."""

    __slots__ = ("_release", "number")

    def __init__(self, number: int, release: str = "release_cache_object") -> None:
        self.number = number
        self._release = native(release)

    def __del__(self) -> None:
        self._release(self.number)

    def __reduce__(self) -> Any:
        raise TypeError("a KVCache or a Step cannot be pickled; KVCache.copy makes a copy")


def sample_of(operation: Operation, like: Array) -> Array:
    """A small array of the kind, type and device of `like`."""
    if getattr(like, "is_meta", False):
        raise InvalidArgument(f"{operation.name}: like is on meta, expected the CPU or a card")
    return first_kind(operation, like).empty(like, (1,))


def integers(operation: str, name: str, values: Any) -> array[int]:
    """The library reads them through `buffer_info()`, so the result must outlive the call."""
    try:
        if type(values) is not list:
            values = values.tolist() if hasattr(values, "tolist") else list(values)
        # Twice as fast as array's own conversion.
        return array("q", struct.pack(f"{len(values)}q", *values))
    except (TypeError, struct.error):
        raise wrong_type(operation, name, values, "a list of 64-bit integers") from None


def reals(operation: str, name: str, values: Any) -> array[float]:
    """As `integers`, from a number, or from an array or nested lists of them."""
    try:
        return array("d", _flattened(values))
    except (TypeError, OverflowError):
        raise wrong_type(operation, name, values, "a number or a list of numbers") from None


def _flattened(values: Any) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple):
        return [values]
    return [number for part in values for number in _flattened(part)]
