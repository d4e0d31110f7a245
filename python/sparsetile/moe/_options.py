"""A group's options, as the binding takes them."""

from collections.abc import Mapping
from typing import Any

from sparsetile._errors import InvalidArgument
from sparsetile._objects import integers
from sparsetile._operation import Scalars
from sparsetile._scalars import boolean, integer, optional_integer, real

DEFAULT_TIMEOUT = 60.0

_SIZES = ("experts", "hidden", "top_k", "max_tokens")
_DEFAULTS = {
    "align": 1,
    "tag_words": 0,
    "capacity": None,
    "rows_per_expert": None,
    "ring_tokens": None,
    "max_sms": None,
    "timeout": DEFAULT_TIMEOUT,
    "exact": False,
    "fp8_only": False,
    "nodes": None,
    "placement": None,
}


class Options:
    """Checks the types. The library checks the values, and `scalars` serves while this lives."""

    def __init__(self, operation: str, given: Mapping[str, Any]) -> None:
        if unknown := sorted(given.keys() - {*_SIZES, *_DEFAULTS}):
            raise InvalidArgument(
                f"{operation}: {unknown[0]} is not an option, expected {', '.join(_DEFAULTS)}"
            )
        values = {**_DEFAULTS, **given}
        sizes = {
            name: integer(operation, name, values[name]) for name in (*_SIZES, "align", "tag_words")
        }
        limits = {
            name: optional_integer(operation, name, values[name])
            for name in ("capacity", "rows_per_expert", "ring_tokens", "max_sms")
        }
        self.hidden = sizes["hidden"]
        self.tag_words = sizes["tag_words"]
        self.rows_per_expert = limits["rows_per_expert"]
        self.fp8_only = boolean(operation, "fp8_only", values["fp8_only"])
        self._lists = []
        for name in ("nodes", "placement"):
            self._lists.append(
                integers(operation, name, [] if values[name] is None else values[name])
            )
            if values[name] is not None and not self._lists[-1]:
                raise InvalidArgument(f"{operation}: {name} is empty, expected entries or None")
        self.scalars: Scalars = (
            *sizes.values(),
            *limits.values(),
            real(operation, "timeout", values["timeout"]),
            boolean(operation, "exact", values["exact"]),
            self.fp8_only,
            *(number for entries in self._lists for number in entries.buffer_info()),
        )
