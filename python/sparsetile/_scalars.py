"""Turns scalar arguments, NumPy's among them, into Python's own types."""

import sys
from numbers import Integral, Real
from typing import Any

from sparsetile._errors import wrong_type


def _is_instance(value: object, module: str, name: str) -> bool:
    """isinstance, for a class of a module that may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _unwrapped(value: Any) -> Any:
    """The number in a NumPy array of no dimensions, as torch.compile shows a NumPy scalar."""
    return value.item() if _is_instance(value, "numpy", "ndarray") and value.ndim == 0 else value


def is_integer(value: object) -> bool:
    value = _unwrapped(value)
    return isinstance(value, Integral) or _is_instance(value, "torch", "SymInt")


def integer(operation: str, name: str, value: Any) -> int:
    value = _unwrapped(value)
    if isinstance(value, bool) or not is_integer(value):
        raise wrong_type(operation, name, value, "an integer")
    # int() would tie an exported graph to the present value of a symbolic size.
    number: int = int(value) if isinstance(value, Integral) else value
    return number


def real(operation: str, name: str, value: Any) -> float:
    value = _unwrapped(value)
    is_number = isinstance(value, Real) or _is_instance(value, "ml_dtypes", "bfloat16")
    if isinstance(value, bool) or not is_number:
        raise wrong_type(operation, name, value, "a real number")
    try:
        return float(value)
    except OverflowError:
        return float("inf")  # The library refuses it.


def boolean(operation: str, name: str, value: Any) -> bool:
    if not (is_integer(value) or _is_instance(value, "numpy", "bool_")):
        raise wrong_type(operation, name, value, "a bool")
    return bool(value)
