"""Turns a mask or score function into the steps that the C++ library reads."""

from typing import Any, TypeAlias

from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._modules import loaded
from sparsetile._operation import Array, Arrays
from sparsetile._tracing import spellings  # noqa: F401 (completes Value)
from sparsetile._tracing.captures import Captures, UnknownCaptureError
from sparsetile._tracing.combinable import Function, is_ready
from sparsetile._tracing.values import INTEGER, REAL, Step, Value, presented, step_of

Numbers: TypeAlias = tuple[float, ...]
# The steps as text, the numbers to put into it, and its tables followed by None.
Program: TypeAlias = tuple[str | None, Numbers, Arrays]

NO_PROGRAM: Program = (None, (), (None,))

_POSITIONS = ("b", "h", "q", "kv")
_MAX_KEPT = 1024

# By what a function captures: its steps, its numbers, and which captured arrays are its tables.
_kept: dict[tuple[Any, ...], tuple[str | None, Numbers, list[int]]] = {}


def trace(operation: str, name: str, function: Function, like: Array | None) -> Program:
    """`name` is the argument's: "score" takes `x` before the positions."""
    if not callable(function):
        raise wrong_type(operation, name, function, f"a function of {_signature(name)}")
    torch = loaded("torch")
    compiling = torch and torch.compiler.is_dynamo_compiling()
    if compiling:
        steps, numbers, tables = _run(name, function)[0]
    elif is_ready(function) and name != "score":
        # Its tables all have dimensions, so `like` changes nothing.
        ready: Program = function.program or trace(operation, name, function.original, None)
        function.program = ready
        return ready
    else:
        try:
            steps, numbers, tables = _traced_once(name, function)
        except (InvalidArgument, TypeError, AttributeError, IndexError) as error:
            raise InvalidArgument(
                f"{operation}: {name} cannot be traced as a function of {_signature(name)}: {error}"
            ) from error
    if len(tables) > 1 and getattr(like, "is_cuda", False):
        tables = tuple([_beside(like, array, bool(compiling)) for array in tables])
    return steps, numbers, tables


def _beside(like: Array, array: Array, compiling: bool) -> Array:
    """As in PyTorch, a tensor of no dimensions on the CPU may serve a call on the GPU."""
    if array is None or not getattr(array, "is_cpu", False) or array.ndim > 0:
        return array
    if compiling:
        return array.to(like.device)
    return like.new_full((), array.item(), dtype=array.dtype)  # A copy would synchronise.


def _signature(name: str) -> str:
    return "(x, b, h, q, kv)" if name == "score" else "(b, h, q, kv)"


def _traced_once(name: str, function: Function) -> Program:
    key: tuple[Any, ...] | None
    try:
        captures = Captures(function)
        key = (name, *captures.key)
        kept = _kept.get(key)
    except (UnknownCaptureError, AttributeError, ValueError, TypeError):
        # The others: an attribute or a variable is not set, or a symbolic shape has no hash.
        key = kept = None
    if kept is not None:
        arrays = captures.arrays
        return kept[0], kept[1], (*[arrays[position] for position in kept[2]], None)

    program, reusable = _run(name, function)
    if key is not None and reusable:
        steps, numbers, tables = program
        positions = [at for at in map(captures.position, tables[:-1]) if at is not None]
        if len(positions) == len(tables) - 1:
            if len(_kept) >= _MAX_KEPT:
                _kept.clear()
            _kept[key] = (steps, numbers, positions)
    return program


def _run(name: str, function: Function) -> tuple[Program, bool]:
    """Also says whether the function left the contents of tensors alone."""
    variables = [Step("x", REAL)] if name == "score" else []
    variables += [Step(position, INTEGER) for position in _POSITIONS]
    arguments = [presented(Value(variable)) for variable in variables]
    if not loaded("torch"):
        return _program(step_of(function(*arguments))), True
    from sparsetile._tracing.torch_mode import Watcher

    watcher = Watcher()
    with watcher:
        result = function(*arguments)
    return _program(step_of(result)), not watcher.computed


def _program(result: Step) -> Program:
    """Lists each step after its operands."""
    lines: list[str] = []
    numbers: list[float] = []
    tables: list[Array] = []
    line_of: dict[Step, int] = {}
    pending = [result]
    while pending:
        step = pending[-1]
        unlisted = [operand for operand in step.operands if operand not in line_of]
        if unlisted:
            pending.append(unlisted[0])
            continue
        words = [step.name]
        if step.array is not None:
            known = [at for at, array in enumerate(tables) if array is step.array]
            words.append(str(known[0] if known else len(tables)))
            if not known:
                tables.append(step.array)
        if step.number is not None:
            numbers.append(step.number)
        line_of[pending.pop()] = len(lines)
        lines.append(" ".join(words + [str(line_of[operand]) for operand in step.operands]))
    return ";".join(lines), tuple(numbers), (*tables, None)
