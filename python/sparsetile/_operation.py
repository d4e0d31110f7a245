"""What the array adapters know of an operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
Arrays: TypeAlias = tuple[Array | None, ...]
Scalars: TypeAlias = tuple[bool | int | float | str | None, ...]
Shape: TypeAlias = tuple[int, ...]
TypeName: TypeAlias = Literal["bfloat16", "float32", "float8_e4m3fn", "int8", "int32", "uint8"]
# Each result's shape and type. A type of None is the first input's.
Layouts: TypeAlias = tuple[tuple[Shape, TypeName | None], ...]


def state_layouts(shape: Shape, width: int) -> Layouts:
    """Those of `(out, lse)`, for a `q` of this shape."""
    return ((*shape[:-1], width), None), (shape[:-1], "float32")


@dataclass(frozen=True, eq=False)
class Operation:
    """A function of the binding, which takes its inputs, its results and then its scalars."""

    name: str
    input_name: Callable[[int], str]
    result_names: tuple[str, ...]
    # The results are caches that it changes in part, so no copy may stand in for one.
    in_place: bool = False
    # Any number of integers and floats may follow this many scalars.
    fixed_scalars: int | None = None
    # For `Kind.call`: a pure function of the first input's shape and one number.
    layouts: Callable[[Shape, int], Layouts] = lambda shape, width: ((shape, None),)

    def array_names(self, inputs: Arrays) -> list[str]:
        return [*map(self.input_name, range(len(inputs))), *self.result_names]
