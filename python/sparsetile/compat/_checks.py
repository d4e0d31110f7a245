"""For adapters that must read a shape before the library has checked the argument."""

from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._operation import Array


def shape_of(operation: str, name: str, array: Array, rank: int, expected: str) -> tuple[int, ...]:
    try:
        shape = tuple(array.shape)
    except (AttributeError, RuntimeError):  # The second is a nested tensor's.
        raise wrong_type(operation, name, array, f"an array {expected}") from None
    if len(shape) != rank:
        raise InvalidArgument(f"{operation}: {name} has shape {list(shape)}, expected {expected}")
    return shape
