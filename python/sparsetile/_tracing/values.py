"""The values that a mask or score function computes with while it is traced.

torch.compile follows this code too, so it keeps to plain classes and functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from sparsetile._errors import InvalidArgument
from sparsetile._modules import loaded
from sparsetile._operation import Array
from sparsetile._scalars import integer, is_instance, is_integer, real

# What a value holds, narrowest first.
BOOL, INTEGER, REAL = range(3)
TORCH_TYPES = ("bool", "int64", "float32")

# Where the binding puts a number into the steps. Apart from the text, it may stay symbolic.
_INTEGER_STEP, _REAL_STEP = "integer #", "real %"

_KEEP_BOOLS = ("and", "or", "xor", "invert", "minimum", "maximum", "where")
_GIVE_BOOLS = ("eq", "ne", "lt", "le", "gt", "ge", "bool")
_GIVE_REALS = ("truediv", "float", "sqrt", "exp", "exp2", "log", "log2", "tanh", "sin", "cos")

_NO_TRUTH = (
    "a traced value has no single truth, so `if`, `and`, `or`, `not`, `in`, `min`, `max` and "
    "`a < b < c` cannot use it. Write st.where(condition, a, b), `&`, `|`, `~`, st.minimum or "
    "st.maximum"
)
_NO_NUMBER = (
    "a traced value is not a Python number. Write st.exp, st.log or st.tanh for `math`'s "
    "functions, and x.int() or x.float() for int(x) and float(x)"
)
_NO_INDEX = (
    "a traced value cannot index a list, a slice or a NumPy, CuPy or JAX array, nor bound a loop. "
    "Put the numbers in an array and write st.table(array)[i]"
)


class Step:
    """One operation, with the number that it stands for or the array that it reads."""

    def __init__(
        self,
        name: str,
        holds: int,
        operands: tuple[Step, ...] = (),
        number: float | None = None,
        array: Array | None = None,
    ) -> None:
        self.name = name
        self.holds = holds
        self.operands = operands
        self.number = number
        self.array = array


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda a: apply(name, a)


def _binary(name: str) -> Callable[[Value, Any], Any]:
    return lambda a, b: apply(name, a, b)


def _reflected(name: str) -> Callable[[Value, Any], Value]:
    return lambda b, a: apply(name, a, b)


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(reason)

    return refuse


class Value:
    """A bool, integer or float32 that is known only when the function runs.

    `spellings` adds the methods that tensors have.
    """

    def __init__(self, step: Step) -> None:
        self._step = step

    def step(self) -> Step:
        return self._step

    def __repr__(self) -> str:
        """Another library's complaint about an index quotes this."""
        return "<a traced value, which indexes only tensors and st.table(array)>"

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("truediv"), _reflected("truediv")
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _binary("mod"), _reflected("mod")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __lshift__, __rlshift__ = _binary("lshift"), _reflected("lshift")
    __rshift__, __rrshift__ = _binary("rshift"), _reflected("rshift")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __lt__, __le__ = _binary("lt"), _binary("le")
    __gt__, __ge__ = _binary("gt"), _binary("ge")
    __neg__, __invert__, __abs__ = _unary("neg"), _unary("invert"), _unary("abs")

    def __pos__(self) -> Value:
        return self

    def __floor__(self) -> Value:
        return apply("int", apply("floor", self))

    def __ceil__(self) -> Value:
        return apply("int", apply("ceil", self))

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    __bool__ = _refusal(_NO_TRUTH)
    __int__ = __float__ = _refusal(_NO_NUMBER)
    __index__ = __array__ = __hash__ = _refusal(_NO_INDEX)


class Table(Value):
    """An array, some of whose indices may be given. With one element left, it is that element."""

    def __init__(self, array: Array, indices: tuple[Step | None, ...]) -> None:
        self.array = array
        self.indices = indices

    def __getitem__(self, key: Any) -> Any:
        return presented(self.at(key))

    def at(self, key: Any) -> Value:
        given = list(key) if isinstance(key, tuple) else [key]
        open_axes = [axis for axis, index in enumerate(self.indices) if index is None]
        if given and given[-1] is Ellipsis:
            given = given[:-1]
        if len(given) > len(open_axes):
            raise InvalidArgument(
                f"a table of shape {self._open_shape()} has {len(given)} indices, expected at most "
                f"{len(open_axes)}"
            )
        if given and given[0] is Ellipsis:
            given = given[1:]
            open_axes = open_axes[len(open_axes) - len(given) :]
        indices = list(self.indices)
        for axis, index in zip(open_axes, given, strict=False):
            if not isinstance(index, slice):
                indices[axis] = step_of(index)
            elif not (index.start is None and index.stop is None and index.step is None):
                raise InvalidArgument("a table takes no slice but `:`. Slice the array beforehand")
        rest = Table(self.array, tuple(indices))
        return rest if any(index is None for index in indices) else Value(rest.step())

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(self._open_shape()[0])])

    def step(self) -> Step:
        if any(index is None for index in self.indices) and set(self._open_shape()) != {1}:
            raise InvalidArgument(
                f"an array of shape {self._open_shape()} is used as a number. Give it an index for "
                "each dimension, as in st.table(array)[h, q]"
            )
        operands = tuple(step_of(0) if index is None else index for index in self.indices)
        holds = holds_of(getattr(self.array, "dtype", "float"))
        return Step("table", holds, operands, array=self.array)

    def _open_shape(self) -> tuple[int, ...]:
        pairs = zip(self.array.shape, self.indices, strict=True)
        return tuple(extent for extent, index in pairs if index is None)


def holds_of(dtype: Any) -> int:
    """For a type of PyTorch, NumPy or Python."""
    name = str(dtype)
    return BOOL if "bool" in name else INTEGER if "int" in name else REAL


def _is_array(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor") or (
        hasattr(value, "__dlpack__") and hasattr(value, "shape")
    )


def presented(value: Any) -> Any:
    """The value as a user's function gets it.

    torch.compile knows `~x` and `3 < x` only for tensors, so there an unused one carries the value.
    It is a meta tensor, so that anything computed from it unseen shows in `table`.
    """
    torch = loaded("torch")
    if not (torch and torch.compiler.is_dynamo_compiling() and type(value) is Value):
        return value
    carrier = torch.empty((), dtype=getattr(torch, TORCH_TYPES[value.step().holds]), device="meta")
    carrier.sparsetile_value = value
    return carrier


def carried(value: Any) -> Any:
    """Undoes `presented`."""
    if is_instance(value, "torch", "Tensor") and hasattr(value, "sparsetile_value"):
        return value.sparsetile_value
    return value


def step_of(value: Any) -> Step:
    value = carried(value)
    if isinstance(value, Value):
        return value.step()
    if isinstance(value, bool) or is_instance(value, "numpy", "bool_"):
        return Step("true" if value else "false", BOOL)
    if not isinstance(value, (int, float)) and _is_array(value):
        return table(value).step()
    if is_integer(value):
        return Step(_INTEGER_STEP, INTEGER, number=integer("its arithmetic", "a number", value))
    if isinstance(value, float) or hasattr(value, "__float__"):
        return Step(_REAL_STEP, REAL, number=real("its arithmetic", "a number", value))
    raise InvalidArgument(
        f"a value is of type {type(value).__name__}, expected a number, a bool or a traced value"
    )


def apply(name: str, *values: Any) -> Value:
    """Records one of the library's steps."""
    operands = tuple([step_of(value) for value in values])
    if name in _GIVE_BOOLS:
        holds = BOOL
    elif name in _GIVE_REALS:
        holds = REAL
    elif name == "int":
        holds = INTEGER
    else:
        widest = max([step.holds for step in operands[-2:]])
        holds = widest if name in _KEEP_BOOLS else max(widest, INTEGER)
    return Value(Step(name, holds, operands))


def table(array: Array) -> Table:
    """Lets a mask or score function look numbers up: `st.table(array)[i, j]`.

    The array is read when the function runs, and lies on the call's device. A negative index
    counts from the end, and one that still lies outside is clamped.
    """
    if isinstance(array, Table):
        return array
    if not _is_array(array):
        raise InvalidArgument(f"table: array is of type {type(array).__name__}, expected an array")
    if getattr(array, "is_meta", False) and len(array.shape) == 0:
        raise InvalidArgument(
            "torch.compile hid an operation on a traced value. Write torch.abs(x) for abs(x), and "
            "likewise for other built-in functions"
        )
    return Table(array, (None,) * len(array.shape))


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, within a mask or score function."""
    return presented(apply("where", condition, a, b))


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two values, within a mask or score function."""
    return presented(apply("minimum", a, b))


def maximum(a: Any, b: Any) -> Any:
    """The larger of two values, within a mask or score function."""
    return presented(apply("maximum", a, b))


def exp(x: Any) -> Any:
    """`e ** x`, within a mask or score function."""
    return presented(apply("exp", x))


def log(x: Any) -> Any:
    """The natural logarithm, within a mask or score function."""
    return presented(apply("log", x))


def tanh(x: Any) -> Any:
    """The hyperbolic tangent, within a mask or score function."""
    return presented(apply("tanh", x))
