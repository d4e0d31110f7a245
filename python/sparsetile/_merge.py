"""Merging attention over disjoint sets of keys."""

from collections.abc import Iterable

from sparsetile._arrays import first_kind
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._operation import Array, Operation

_STATE = ("out", "lse")
MERGE_STATES = Operation(
    "merge_states",
    lambda index: f"parts[{index // 2}].{_STATE[index % 2]}",
    _STATE,
    layouts=lambda shape, _: ((shape, None), (shape[:-1], "float32")),
)


def merge_states(
    parts: Iterable[tuple[Array, Array]], *, out: Array | None = None
) -> tuple[Array, Array]:
    """Combines `(out, lse)` pairs over disjoint sets of keys into the pair over all of them.

    A sink belongs in exactly one part. `out` is the array to write the result to, and may be one
    of the parts' own.
    """
    if not isinstance(parts, (list, tuple)) and not isinstance(parts, Iterable):
        raise wrong_type("merge_states", "parts", parts, "a list of (out, lse) pairs")
    inputs: list[Array] = []
    for position, part in enumerate(parts):
        if not isinstance(part, (tuple, list)):
            raise wrong_type("merge_states", f"parts[{position}]", part, "an (out, lse) pair")
        if len(part) != 2:
            raise InvalidArgument(
                f"merge_states: parts[{position}] has {len(part)} items, expected (out, lse)"
            )
        inputs += part
    if not inputs:
        raise InvalidArgument("merge_states: there are 0 parts, expected at least 1")

    return first_kind(MERGE_STATES, inputs[0]).call(MERGE_STATES, tuple(inputs), out, 0, ())
