"""Rotary position embeddings."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from sparsetile._arrays import first_kind
from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._objects import Handle, native, reals
from sparsetile._operation import Array, Operation
from sparsetile._scalars import boolean, integer, optional_integer, real

APPLY_ROPE = Operation("apply_rope", lambda index: ("x", "positions")[index], ("out",))

# In the binding's order.
_NUMBERS = (
    "rope_theta", "partial_rotary_factor", "factor", "attention_factor", "low_freq_factor",
    "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
)  # fmt: skip
_LISTS = ("short_factor", "long_factor")
_TRAINED_LENGTH = "original_max_position_embeddings"
# Models that have these rotate in a way of their own.
_FOREIGN = ("mrope_section", "short_mscale", "long_mscale", "alpha")


def _checked(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without the entries that are None."""
    if parameters is None:
        return {}
    if not isinstance(parameters, Mapping):
        raise wrong_type("Rope", "parameters", parameters, "a dictionary, as rope_parameters is")
    given = {name: value for name, value in parameters.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, Mapping):
            raise InvalidArgument(
                f"Rope: parameters has a dictionary under {name!r}, expected one layer type's"
            )
        if name in _FOREIGN:
            raise Unsupported(f"Rope: parameters has {name!r}, expected a standard rope_type")
    return given


class Rope:
    """A rotary position embedding.

    Args:
        head_dim: The numbers in a head, up to 576.
        parameters: transformers' `rope_parameters`. `rope_type` is "default", "linear",
            "dynamic", "llama3", "yarn" or "longrope"; each takes a `partial_rotary_factor`.
        max_position_embeddings: The model's length. "dynamic" needs it, and other types take
            defaults from it.
        interleaved: A pair is two neighbours, and not a number from each half of what is rotated.
    """

    def __init__(
        self,
        head_dim: int,
        parameters: Mapping[str, Any] | None = None,
        *,
        max_position_embeddings: int | None = None,
        interleaved: bool = False,
    ) -> None:
        self.head_dim = integer("Rope", "head_dim", head_dim)
        self.parameters = given = _checked(parameters)
        self.max_position_embeddings = optional_integer(
            "Rope", "max_position_embeddings", max_position_embeddings
        )
        self.interleaved = boolean("Rope", "interleaved", interleaved)
        rope_type = given.get("rope_type", given.get("type", "default"))
        if not isinstance(rope_type, str):
            raise wrong_type("Rope", "rope_type", rope_type, "a string")
        short, long = (reals("Rope", name, given.get(name, ())) for name in _LISTS)
        number = native("Rope")(
            self.head_dim,
            self.max_position_embeddings,
            self.interleaved,
            rope_type,
            optional_integer("Rope", _TRAINED_LENGTH, given.get(_TRAINED_LENGTH)),
            boolean("Rope", "truncate", given.get("truncate", True)),
            *[real("Rope", name, given[name]) if name in given else None for name in _NUMBERS],
            *short.buffer_info(),
            *long.buffer_info(),
        )
        self._handle = Handle(number)

    def __repr__(self) -> str:
        return f"Rope({self.head_dim}, {self.parameters})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(
            Rope, max_position_embeddings=self.max_position_embeddings, interleaved=self.interleaved
        )
        return make, (self.head_dim, self.parameters)

    def apply(
        self, x: Array, positions: Array, *, length: int | None = None, out: Array | None = None
    ) -> Array:
        """Rotates `x [T, H, D]` to the integer `positions [T]`.

        Args:
            length: The sequence's length, which "dynamic" and "longrope" go by. The default is
                the largest position plus 1.
            out: The array to write the result to. It may be `x`.
        """
        kind = first_kind(APPLY_ROPE, x)
        scalars = (self._handle.number, optional_integer(APPLY_ROPE.name, "length", length))
        return kind.call(APPLY_ROPE, (x, positions), out, 0, scalars)[0]
