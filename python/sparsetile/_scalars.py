"""Turns scalar arguments, NumPy's among them, into Python's own types.

Each function lets the usual type through first: a whole GPU call has a few microseconds.
"""

from numbers import Integral, Real
from typing import Any

from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._modules import loaded

_LEAST_INTEGER, _MOST_INTEGER = -(2**63), 2**63 - 1


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance, for a class of a module that may not have been imported."""
    return isinstance(value, getattr(loaded(module), name, ()))


def _unwrapped(value: Any) -> Any:
    """The number in a NumPy array of no dimensions, as torch.compile shows a NumPy scalar."""
    return value.item() if is_instance(value, "numpy", "ndarray") and value.ndim == 0 else value


def is_integer(value: object) -> bool:
    value = _unwrapped(value)
    return isinstance(value, Integral) or is_instance(value, "torch", "SymInt")


def integer(operation: str, name: str, value: Any) -> int:
    if type(value) is not int:
        value = _unwrapped(value)
        if isinstance(value, bool) or not is_integer(value):
            raise wrong_type(operation, name, value, "an integer")
        if not isinstance(value, Integral):
            # int() would tie an exported graph to the present value of a symbolic size.
            symbolic: int = value
            return symbolic
        value = int(value)
    number: int = value
    if _LEAST_INTEGER <= number <= _MOST_INTEGER:
        return number
    raise InvalidArgument(f"{operation}: {name} is not an integer of at most 64 bits")


def optional_integer(operation: str, name: str, value: Any) -> int | None:
    return None if value is None else integer(operation, name, value)


def real(operation: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    value = _unwrapped(value)
    is_number = isinstance(value, Real) or is_instance(value, "ml_dtypes", "bfloat16")
    if isinstance(value, bool) or not is_number:
        raise wrong_type(operation, name, value, "a real number")
    try:
        return float(value)
    except OverflowError:
        return float("inf")  # The library refuses it.


def boolean(operation: str, name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not (is_integer(value) or is_instance(value, "numpy", "bool_")):
        raise wrong_type(operation, name, value, "a bool")
    return bool(value)
