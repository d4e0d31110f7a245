"""PyTorch's and NumPy's names for the steps. A function is also the method of the same name."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from sparsetile._errors import InvalidArgument
from sparsetile._modules import loaded
from sparsetile._tracing.values import (
    INTEGER,
    TORCH_TYPES,
    Value,
    apply,
    holds_of,
    step_of,
    table,
)

_CASTS = ("bool", "int", "float")  # By what a value holds.

_OTHER_NAMES = {
    "abs": "absolute",
    "and": "bitwise_and",
    "ceil": "",
    "cos": "",
    "eq": "equal",
    "exp": "",
    "exp2": "",
    "float": "double half bfloat16",
    "floor": "",
    "floordiv": "floor_divide",
    "ge": "greater_equal",
    "gt": "greater",
    "int": "long short",
    "bool": "",
    "invert": "bitwise_not",
    "le": "less_equal",
    "log": "",
    "log2": "",
    "lshift": "bitwise_left_shift left_shift",
    "lt": "less",
    "maximum": "",
    "minimum": "",
    "mod": "remainder",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "or": "bitwise_or",
    "pow": "power",
    "rshift": "bitwise_right_shift right_shift",
    "sin": "",
    "sqrt": "",
    "tanh": "",
    "truediv": "true_divide",
    "xor": "bitwise_xor",
}


def _plain(name: str) -> Callable[..., Value]:
    return lambda *values: apply(name, *values)


def _logical(name: str) -> Callable[..., Value]:
    return lambda *values: apply(name, *[apply("bool", value) for value in values])


def _cast(x: Any, *targets: Any, dtype: Any = None, **_placement: Any) -> Value:
    """To the type of a dtype or of another value. A device among the targets changes nothing."""
    for target in (dtype, *targets):
        if isinstance(target, Value):
            return apply(_CASTS[target.step().holds], x)
        if target is not None and not isinstance(target, int):
            name = str(getattr(target, "dtype", target))
            if any(word in name for word in _CASTS):
                return apply(_CASTS[holds_of(name)], x)
    return Value(step_of(x))


def _filled_like(like: Any, fill_value: Any, *, dtype: Any = None, **_placement: Any) -> Value:
    return _cast(fill_value, like, dtype=dtype)


def _new_full(like: Any, size: Any, fill_value: Any, **options: Any) -> Value:
    return _filled_like(like, fill_value, **options)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _truncate(x: Any) -> Value:
    return apply("where", apply("lt", x, 0), apply("ceil", x), apply("floor", x))


def _round(x: Value) -> Value:
    """Ties go to the even neighbour."""
    below = apply("floor", x)
    rest = x - below
    return apply("where", (rest > 0.5) | ((rest == 0.5) & (below % 2 == 1)), below + 1, below)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return apply("truediv", a, b)
    floored = apply("floordiv", a, b)
    if rounding_mode == "floor":
        return floored
    if floored.step().holds != INTEGER:
        return _truncate(apply("truediv", a, b))
    return floored + ((floored < 0) & (apply("mod", a, b) != 0))


def _fmod(a: Any, b: Any) -> Value:
    rest = apply("mod", apply("abs", a), apply("abs", b))
    return apply("where", apply("lt", a, 0), -rest, rest)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: _plain(step) for step, others in _OTHER_NAMES.items() for name in (step, *others.split())
} | {
    "add": lambda a, b, alpha=None: apply("add", a, b if alpha is None else apply("mul", b, alpha)),
    "sub": lambda a, b, alpha=None: apply("sub", a, b if alpha is None else apply("mul", b, alpha)),
    "subtract": _plain("sub"),
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("xor"),
    "logical_not": _logical("invert"),
    "where": lambda condition, input, other: apply("where", condition, input, other),
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "min": _plain("minimum"),
    "max": _plain("maximum"),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: apply("maximum", x, min),
    "clamp_max": lambda x, max: apply("minimum", x, max),
    "relu": lambda x, inplace=False: apply("maximum", x, 0),
    "div": _divide,
    "divide": _divide,
    "fmod": _fmod,
    "trunc": _truncate,
    "round": _round,
    "sign": lambda x: _cast(apply("where", x < 0, -1, x > 0), x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "log10": lambda x: apply("log", x) / math.log(10),
    "log1p": lambda x: apply("log", 1 + x),
    "sigmoid": _sigmoid,
    "softplus": lambda x: apply("maximum", x, 0) + apply("log", 1 + apply("exp", -abs(x))),
    "silu": lambda x, inplace=False: x * _sigmoid(x),
    "to": _cast,
    "type": _cast,
    "type_as": _cast,
    "astype": _cast,
    "positive": _cast,
    "clone": _cast,
    "detach": _cast,
    "as_tensor": _cast,
    "tensor": _cast,
    "scalar_tensor": lambda x, dtype=float, **_: _cast(x, dtype=dtype),
    "full_like": _filled_like,
    "zeros_like": lambda like, **options: _filled_like(like, 0, **options),
    "ones_like": lambda like, **options: _filled_like(like, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda like, size, **options: _filled_like(like, 0, **options),
    "new_ones": lambda like, size, **options: _filled_like(like, 1, **options),
    "new_tensor": _filled_like,
    "getitem": lambda array, key: table(array).at(key),
}


def _cannot_trace(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"`{name}` has no traced form. Write it with arithmetic, st.where and look-ups, or compute "
        "it beforehand into an array and look that up"
    )


def call(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Records a library's function, method or operator, such as `where` or `__rsub__`."""
    if name in ("__bool__", "__int__", "__float__", "__index__"):
        return getattr(Value, name)()
    bare = name[2:-2] if name.startswith("__") else name.partition(".")[0]  # As in `tanh.default`.
    if bare in FUNCTIONS:
        return FUNCTIONS[bare](*arguments, **options)
    if bare.startswith("r") and bare[1:] in FUNCTIONS:
        return FUNCTIONS[bare[1:]](arguments[1], arguments[0], **options)
    # `x += y` and its like, on a tensor. They give a new value, as on a number.
    if name.startswith("__i") and bare[1:] in FUNCTIONS:
        return FUNCTIONS[bare[1:]](*arguments, **options)
    if name in ("add_", "sub_", "mul_", "div_", "floor_divide_", "remainder_", "pow_"):
        return FUNCTIONS[name[:-1]](*arguments, **options)
    raise _cannot_trace(name)


def _torch_function(
    _class: type, function: Any, _types: Any, arguments: Any = (), options: Any = None
) -> Any:
    return call(function.__name__, tuple(arguments), options or {})


def _array_ufunc(_value: Value, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
    return call(ufunc.__name__ if method == "__call__" else method, arguments, options)


def _array_function(_value: Value, function: Any, _types: Any, arguments: Any, options: Any) -> Any:
    return call(function.__name__, arguments, options)


def _missing(_value: Value, name: str) -> NoReturn:
    raise AttributeError(str(_cannot_trace(name)))


def _dtype(value: Value) -> Any:
    name = TORCH_TYPES[value.step().holds]
    return getattr(loaded("torch"), name, name)


_MEMBERS: dict[str, Any] = {
    name: function for name, function in FUNCTIONS.items() if name != "getitem"
} | {
    "where": lambda x, condition, other: apply("where", condition, x, other),
    "dtype": property(_dtype),
    "device": None,
    "__round__": lambda x: apply("int", _round(x)),
    "__getattr__": _missing,
    "__torch_function__": classmethod(_torch_function),
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
}
for _name, _member in _MEMBERS.items():
    setattr(Value, _name, _member)
