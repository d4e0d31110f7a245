"""One member of a group, and what its calls give."""

from __future__ import annotations

import json
from array import array
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from sparsetile._arrays import first_kind, input_kind
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._modules import loaded
from sparsetile._objects import Handle, native
from sparsetile._operation import Array, Arrays, Operation
from sparsetile._scalars import boolean

if TYPE_CHECKING:
    from sparsetile._arrays.kind import Kind
    from sparsetile.moe._launchers import Launcher
    from sparsetile.moe._options import Options

_INPUTS = ("x", "expert_ids", "weights", "x's scales", "tags")
_RESULTS = ("rows", "expert_starts", "expert_ends", "routes", "the rows' scales", "the rows' tags")
DISPATCH = Operation("dispatch", lambda index: _INPUTS[index], (*_RESULTS, "order"))
ROUTE = Operation("route", lambda index: _INPUTS[1 + index], ("routes", "order"))
COMBINE = Operation("combine", lambda index: ("expert_rows", "routes")[index], ("out", "order"))
_REFUSE = Operation("refuse", lambda index: ("like", "routes")[index], ())
_CHECK = Operation("check", lambda index: "like", ())
_TRAFFIC = Operation("traffic", lambda index: "like", ())

_SCALE_COLUMNS = 128
# DeepGEMM reads each column of scales from a multiple of 16 bytes.
_SCALE_ROW_ALIGNMENT = 4
_tickets = count(1)


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What a rank has received. Rows outside the experts' ranges hold anything.

    Attributes:
        rows: `[capacity, hidden]`. Local expert `e` has those from `expert_starts[e]` up to
            `expert_ends[e]`, by source rank, token and slot.
        routes: The way back, for `combine`.
        scales: With e4m3 rows, float32 `[capacity, ceil(hidden / 128)]`, column-major. With
            `rows_per_expert` the first dimension is split into experts and their rows.
        tags: With `tag_words`, int32 `[capacity, tag_words]`.
        tokens: The number of tokens that this rank sent.
    """

    rows: Array
    expert_starts: Array
    expert_ends: Array
    routes: Array
    scales: Array | None
    tags: Array | None
    tokens: int

    def _arrays(self) -> Arrays:
        return self.rows, self.expert_starts, self.expert_ends, self.routes, self.scales, self.tags


class Traffic(NamedTuple):
    """The bytes that a rank has sent to other nodes.

    Payload is the rows in use, with their scales and tags. The wire also carries routing, padding
    and the unused part of whole buffers.
    """

    dispatch_payload_bytes: int
    combine_payload_bytes: int
    dispatch_wire_bytes: int
    combine_wire_bytes: int


def _ticket() -> int:
    """Tells one call from the last. It is 0 while PyTorch traces, when no call is made."""
    torch = loaded("torch")
    return 0 if torch and torch.compiler.is_compiling() else next(_tickets)


def _require_dispatched(operation: str, name: str, value: object) -> None:
    if not isinstance(value, Dispatched):
        raise wrong_type(operation, name, value, "what dispatch returned")


class Rank:
    """From `local_group` or `join`. All ranks make the same calls in the same order.

    A call that one rank refuses, or in which one overflows, is an InvalidArgument on all, and the
    group stays usable. After a Timeout every call raises. On the GPU, an error that the host
    cannot see at once is raised by `check` or by a later `combine`.

    Attributes:
        index, ranks: This rank's number, and how many there are.
        nodes: Each rank's node, numbered from 0.
        local_experts: This rank's experts, ascending.
        capacity: The length of `Dispatched.rows`.
    """

    def __init__(
        self, number: int, like: Array, options: Options, launcher: Launcher | None = None
    ) -> None:
        self._handle: Handle | None = Handle(number, "release_rank")
        self._number = number
        self._like = like
        self._options = options
        self._launcher = launcher
        facts = json.loads(str(native("describe_rank")(number)))
        self.index: int = facts[0]
        self.capacity: int = facts[1]
        self._route_words: int = facts[2]
        self.local_experts: tuple[int, ...] = tuple(facts[3])
        self.nodes: tuple[int, ...] = tuple(facts[4])
        self.ranks = len(self.nodes)

    def __repr__(self) -> str:
        return f"Rank({self.index} of {self.ranks}, on node {self.nodes[self.index]})"

    def __reduce__(self) -> Any:
        raise TypeError("a Rank cannot be pickled or copied; each process joins for itself")

    def __enter__(self) -> Rank:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Leaves the group, as dropping the rank does. Delete graphs of its calls first."""
        self._handle = None
        self._launcher = None

    def dispatch(
        self,
        x: Array | tuple[Array, Array],
        expert_ids: Array,
        weights: Array,
        *,
        fp8: bool = False,
        tags: Array | None = None,
        out: Dispatched | None = None,
    ) -> Dispatched:
        """Takes each token to its experts. Any number of dispatches may await their `combine`.

        Args:
            x: `[T, hidden]`, or `(e4m3, scales)`, which implies `fp8`. `T` differs by rank, and
                may be 0.
            expert_ids, weights: `[T, top_k]`. An id of -1 is none.
            fp8: The rows arrive as e4m3, with a power-of-two scale for each 128 numbers.
            tags: Int32 `[T, tag_words]`, to arrive with each copy of a token.
            out: An earlier result, whose arrays are to be used again.
        """
        ticket = _ticket()
        try:
            fp8 = boolean("dispatch", "fp8", fp8) or self._options.fp8_only
            scales = None
            if isinstance(x, tuple):
                if len(x) != 2:
                    raise wrong_type("dispatch", "x", x, "an array or a pair (e4m3, scales)")
                x, scales, fp8 = x[0], x[1], True
            kind = first_kind(DISPATCH, x)
            if out is None:
                results = self._new_results(kind, x, fp8)
            else:
                _require_dispatched("dispatch", "out", out)
                if fp8 != (out.scales is not None):
                    wanted = "an FP8" if fp8 else "a plain"
                    raise InvalidArgument(f"dispatch: out differs in fp8, expected {wanted} one")
                results = out._arrays()
            shape = kind.shape(x)
            self._run(kind, DISPATCH, (x, expert_ids, weights, scales, tags), results, ticket)
        except Exception:
            self._refuse("dispatch", ticket)
            raise
        rows, starts, ends, routes, row_scales, row_tags = results
        return Dispatched(rows, starts, ends, routes, row_scales, row_tags, shape[0])

    def route(self, expert_ids: Array, weights: Array, got: Dispatched) -> Dispatched:
        """`got` with other weights, for those that come late. The ids must be its dispatch's."""
        ticket = _ticket()
        try:
            _require_dispatched("route", "got", got)
            kind = first_kind(ROUTE, expert_ids)
            routes = kind.empty(expert_ids, (self._route_words,), "int32")
            self._run(kind, ROUTE, (expert_ids, weights), (routes,), ticket)
        except Exception:
            self._refuse("route", ticket)
            raise
        bounds = got.expert_starts, got.expert_ends
        return Dispatched(got.rows, *bounds, routes, got.scales, got.tags, got.tokens)

    def combine(self, expert_rows: Array, got: Dispatched, *, out: Array | None = None) -> Array:
        """`y[t] = sum_k weights[t, k] * (that expert's row for t)`, as `[T, hidden]`.

        `expert_rows` lies as `got.rows` does, and may end after the last row in use. The bits are
        the same on every back end and transport. A dispatch that raised is not combined.
        """
        ticket = _ticket()
        try:
            _require_dispatched("combine", "got", got)
            kind = input_kind(COMBINE, 0, expert_rows)
            if out is None:
                out = kind.empty(expert_rows, (got.tokens, self._options.hidden))
            self._run(kind, COMBINE, (expert_rows, got.routes), (out,), ticket)
        except Exception:
            self._refuse("combine", ticket, got.routes if isinstance(got, Dispatched) else None)
            raise
        return out

    def check(self) -> None:
        """Waits for the calls so far and for the current stream, and raises what went wrong."""
        first_kind(_CHECK, self._like).run(_CHECK, (self._like,), (), (self._number,))

    def traffic(self) -> Traffic:
        """The totals since the group was made. It waits as `check` does."""
        totals = array("q", [0] * len(Traffic._fields))
        scalars = (self._number, *totals.buffer_info())
        first_kind(_TRAFFIC, self._like).run(_TRAFFIC, (self._like,), (), scalars)
        return Traffic(*totals)

    def refuse(self, call: str, got: Dispatched | None = None) -> None:
        """Stands in for a "dispatch", "route" or "combine" of `got` that the caller cannot make.

        The other ranks then get an error at once, and not a time-out.
        """
        if call not in ("dispatch", "route", "combine"):
            raise InvalidArgument(f"refuse: call is {call!r}, expected dispatch, route or combine")
        if got is not None:
            _require_dispatched("refuse", "got", got)
        self._refuse(call, _ticket(), None if got is None else got.routes)

    def _refuse(self, call: str, ticket: int, routes: Array | None = None) -> None:
        if ticket and self._handle is not None:
            scalars = (self._number, ticket, call)
            first_kind(_REFUSE, self._like).run(_REFUSE, (self._like, routes), (), scalars)

    def _run(
        self, kind: Kind, operation: Operation, inputs: Arrays, results: Arrays, ticket: int
    ) -> None:
        # A compiler neither drops nor reorders calls that all seem to write to one tensor.
        order = None if ticket else self._like
        kind.run(operation, inputs, (*results, order), (self._number, ticket))

    def _new_results(self, kind: Kind, x: Array, fp8: bool) -> Arrays:
        options, experts = self._options, (len(self.local_experts),)
        return (
            kind.empty(x, (self.capacity, options.hidden), "float8_e4m3fn" if fp8 else None),
            kind.empty(x, experts, "int32"),
            kind.empty(x, experts, "int32"),
            kind.empty(x, (self._route_words,), "int32"),
            self._new_scales(kind, x) if fp8 else None,
            kind.empty(x, (self.capacity, options.tag_words), "int32")
            if options.tag_words
            else None,
        )

    def _new_scales(self, kind: Kind, x: Array) -> Array:
        columns = -(-self._options.hidden // _SCALE_COLUMNS)
        rows = self._options.rows_per_expert or self.capacity
        experts = (len(self.local_experts),) if self._options.rows_per_expert else ()
        if not kind.has_views:
            return kind.empty(x, (*experts, rows, columns), "float32")
        padded = rows + -rows % _SCALE_ROW_ALIGNMENT
        return kind.empty(x, (*experts, columns, padded), "float32")[..., :rows].swapaxes(-1, -2)
