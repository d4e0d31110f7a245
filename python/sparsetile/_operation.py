"""What the array adapters know of an operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

Array: TypeAlias = Any
Arrays: TypeAlias = tuple[Array | None, ...]
Scalars: TypeAlias = tuple[bool | int | float | str | None, ...]


@dataclass(frozen=True)
class Operation:
    """A function of the binding, which takes its inputs, its results and then its scalars."""

    name: str
    input_name: Callable[[int], str]
    result_names: tuple[str, ...]
    # The results are caches that it changes in part, so no copy may stand in for one.
    in_place: bool = False
    # Any number of integers and floats may follow this many scalars.
    fixed_scalars: int | None = None

    def array_names(self, inputs: Arrays) -> list[str]:
        return [*map(self.input_name, range(len(inputs))), *self.result_names]
