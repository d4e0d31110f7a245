"""DeepEP's normal mode: a row for each token and rank, and sums without weights.

It is a group in which each rank is one expert, with a token's choices riding in its tags. A Buffer
is told no sizes, so a census comes before each dispatch, and from it all ranks decide alike whether
they need a larger group.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sparsetile._errors import InvalidArgument, Unsupported
from sparsetile._operation import Array
from sparsetile.compat._ep_checks import INDEX_TYPES, ROW_TYPES, experts_per_rank, require_tensor
from sparsetile.compat._ep_events import is_capturing
from sparsetile.moe import Dispatched, Rank

Join = Callable[..., Rank]

MOST_LOCAL_EXPERTS = 1024
_FEWEST_TOKENS = 256
_SCALE_COLUMNS = 128


class Form(NamedTuple):
    """What all ranks of a dispatch share. `top_k` is 0 without `topk_idx`."""

    hidden: int
    top_k: int
    experts: int
    row_type: int
    is_padded: int


class Counts(NamedTuple):
    most_tokens: int
    most_rows: int
    rows: int
    by_expert: list[int]


@dataclass(frozen=True)
class Batch:
    """A dispatch's arguments, checked."""

    form: Form
    x: Array
    in_rank: Array
    per_expert: Array
    topk_idx: Array | None
    topk_weights: Array | None
    worst_rows: int


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _ones(like: Array) -> Array:
    return torch.ones(like.shape, dtype=torch.float32, device=like.device)


def check_rows(x: Any, device: Any) -> tuple[int, int, int]:
    """The tokens, the hidden size and the index of the type in which they are combined."""
    if not isinstance(x, tuple):
        tokens, hidden = require_tensor("dispatch", "x", x, (None, None), ROW_TYPES, device)
        return tokens, hidden, ROW_TYPES.index(x.dtype)
    if len(x) != 2:
        raise InvalidArgument(f"dispatch: x has {len(x)} parts, expected (e4m3, scales)")
    if getattr(x[1], "dtype", None) == torch.int32:
        raise Unsupported("dispatch: x's scales are packed ue8m0, expected float32")
    e4m3 = (torch.float8_e4m3fn,)
    tokens, hidden = require_tensor("dispatch", "x", x[0], (None, None), e4m3, device)
    scales = (tokens, -(-hidden // _SCALE_COLUMNS))
    require_tensor("dispatch", "x's scales", x[1], scales, (torch.float32,), device)
    return tokens, hidden, ROW_TYPES.index(torch.bfloat16)


def check_batch(
    x: Any,
    in_rank: Array,
    per_expert: Array,
    topk_idx: Array | None,
    topk_weights: Array | None,
    worst_rows: int,
    ranks: int,
    device: Any,
) -> Batch:
    name = "dispatch"
    tokens, hidden, row_type = check_rows(x, device)
    require_tensor(name, "is_token_in_rank", in_rank, (tokens, ranks), (torch.bool,), device)
    (experts,) = require_tensor(
        name, "num_tokens_per_expert", per_expert, (None,), INDEX_TYPES, device
    )
    if experts_per_rank(name, experts, ranks) > MOST_LOCAL_EXPERTS:
        raise Unsupported(
            f"dispatch: there are {experts} experts, expected at most {MOST_LOCAL_EXPERTS} a rank"
        )
    top_k = 0
    if topk_idx is not None or topk_weights is not None:
        _, top_k = require_tensor(name, "topk_idx", topk_idx, (tokens, None), INDEX_TYPES, device)
        require_tensor(name, "topk_weights", topk_weights, (tokens, top_k), ROW_TYPES, device)
    if not 0 <= worst_rows < 2**31:
        raise InvalidArgument(f"dispatch: num_worst_tokens is {worst_rows}, expected a row count")
    form = Form(hidden, top_k, experts, row_type, int(worst_rows > 0))
    return Batch(form, x, in_rank, per_expert, topk_idx, topk_weights, worst_rows)


class Census:
    """Each rank sends every rank a row of numbers: its form, its sizes and its counts."""

    def __init__(self, join: Join, ranks: int, device: Any) -> None:
        self._header = len(Form._fields) + 2
        self._words = self._header + ranks + MOST_LOCAL_EXPERTS
        self._everyone = torch.arange(ranks, device=device)[:, None]
        like = torch.empty(0, dtype=torch.bfloat16, device=device)
        sizes = {"hidden": 2 * self._words, "top_k": 1, "max_tokens": ranks}
        self.rank = join(experts=ranks, like=like, max_sms=1, **sizes)

    def take(self, batch: Batch) -> Counts:
        ranks, header = self.rank.ranks, self._header
        local = batch.form.experts // ranks
        experts = slice(header + ranks, header + ranks + local)
        mine = self._everyone.new_zeros((ranks, self._words), dtype=torch.int32)
        own = (*batch.form, len(batch.in_rank), batch.worst_rows)
        mine[:, :header] = torch.tensor(own, dtype=torch.int32)
        mine[:, header : header + ranks] = batch.in_rank.sum(0)
        mine[:, experts] = batch.per_expert.reshape(ranks, local)
        got = self.rank.dispatch(mine.view(torch.bfloat16), self._everyone, _ones(self._everyone))
        self.rank.check()
        table = got.rows[:ranks].view(torch.int32).cpu()
        *forms, tokens, worst = table[:, :header].T.tolist()
        for name, values in zip(Form._fields, forms, strict=True):
            for rank, value in enumerate(values):
                if value != values[0]:
                    raise InvalidArgument(
                        f"dispatch: {name} is {value} on rank {rank}, expected {values[0]} as on "
                        "rank 0"
                    )
        rows = table[:, header : header + ranks].sum(0).tolist()
        for rank in range(ranks):
            if 0 < worst[rank] < rows[rank]:
                raise InvalidArgument(
                    f"dispatch: rank {rank} would receive {rows[rank]} rows, expected at most "
                    f"num_worst_tokens, {worst[rank]}"
                )
        by_expert = table[:, experts].sum(0).tolist()
        return Counts(max(tokens), max(rows + worst), rows[self.rank.index], by_expert)


class Road:
    """A group for one form. A row's tags are its ids, its weights, its rank and its token."""

    def __init__(
        self, join: Join, form: Form, ranks: int, tokens: int, rows: int, device: Any, sms: int
    ) -> None:
        self.max_tokens = tokens
        self.is_captured = False
        self.slots = min(form.top_k or ranks, ranks)
        self.like = torch.empty(0, dtype=ROW_TYPES[form.row_type], device=device)
        self._join = join
        self._top_k = form.top_k
        self._back: Rank | None = None
        self.rank = join(
            experts=ranks,
            hidden=form.hidden,
            top_k=self.slots,
            max_tokens=tokens,
            like=self.like,
            capacity=rows,
            tag_words=2 * form.top_k + 2,
            exact=not form.is_padded,
            max_sms=sms,
        )

    def address(self, batch: Batch) -> tuple[Array, Array]:
        """Each token's ranks, and its tags."""
        tokens, ranks = batch.in_rank.shape
        targets = torch.where(batch.in_rank, torch.arange(ranks, device=self.like.device), -1)
        if self.slots < ranks:
            targets = targets.topk(self.slots, sorted=False).values
        numbers = torch.arange(tokens, dtype=torch.int32, device=self.like.device)[:, None]
        parts = [torch.full_like(numbers, self.rank.index), numbers]
        if batch.topk_idx is not None and batch.topk_weights is not None:
            ids = batch.topk_idx.clamp(-1, batch.form.experts).int()
            parts = [ids, batch.topk_weights.detach().float().view(torch.int32), *parts]
        return targets, torch.cat(parts, 1)

    def sum_weights(self, weights: Array, handle: Handle) -> Array:
        """The sums must be float32, so the weights go home as tags of a group that runs back."""
        ranks, top_k, tokens = self.rank.ranks, self._top_k, handle.got.tokens
        if self._back is None:
            if is_capturing(self.like.device):
                raise Unsupported("combine: the first call with topk_weights is being captured")
            self._back = self._join(
                experts=ranks,
                hidden=8,
                top_k=1,
                max_tokens=self.rank.capacity,
                like=self.like,
                capacity=self.max_tokens * self.slots,
                tag_words=top_k + 2,
                max_sms=1,
            )
        got = handle.got
        assert got.tags is not None
        home = torch.where(handle.in_use(), got.tags[: handle.rows, -2:-1], -1)
        places = got.tags[: handle.rows, -1:]
        tags = torch.cat(
            [weights.detach().view(torch.int32), torch.full_like(places, self.rank.index), places],
            1,
        )
        back = self._back.dispatch(
            self.like.new_zeros(handle.rows, 8), home, _ones(home), tags=tags
        )
        assert back.tags is not None
        arrived = torch.arange(len(back.tags), device=home.device) < back.expert_ends
        # One place for each token and rank, and a last one for the unused rows.
        cells = torch.where(arrived, back.tags[:, -1] * ranks + back.tags[:, -2], tokens * ranks)
        terms = weights.new_zeros(tokens * ranks + 1, top_k)
        terms[cells] = back.tags[:, :top_k].view(torch.float32)
        return terms[:-1].view(tokens, ranks, top_k).sum(1)


@dataclass(frozen=True, eq=False)
class Handle:
    """What `combine`, or a dispatch with the same routing, needs of a dispatch."""

    road: Road
    form: Form
    targets: Array
    tags: Array
    got: Dispatched
    rows: int

    def in_use(self) -> Array:
        """Which rows hold a token, as a column. With `num_worst_tokens`, not all do."""
        return (torch.arange(self.rows, device=self.tags.device) < self.got.expert_ends)[:, None]

    def tensors(self) -> tuple[Any, ...]:
        return self.targets, self.tags, self.got.routes, self.got.tags, self.got.expert_ends

    def choices(self) -> tuple[Array, Array]:
        """The rows' ids among this rank's experts, and their weights; -1 and 0 for the others."""
        top_k, rank = self.form.top_k, self.road.rank
        local = self.form.experts // rank.ranks
        assert self.got.tags is not None
        tags = self.got.tags[: self.rows]
        ids = tags[:, :top_k] - rank.index * local
        mine = (ids >= 0) & (ids < local) & self.in_use()
        weights = tags[:, top_k : 2 * top_k].view(torch.float32)
        return torch.where(mine, ids, -1), torch.where(mine, weights, 0)


def send(road: Road, x: Any, targets: Array, tags: Array, rows: int) -> tuple[Any, Dispatched]:
    """The first `rows` received rows, in the form of `x`, and the rest of the result."""
    got = road.rank.dispatch(x, targets, _ones(targets), tags=tags)
    received = got.rows[:rows]
    if got.scales is not None:
        received = received, got.scales[:rows].contiguous()
    # An engine frees the rows long before it combines, so the handle must not hold them.
    bounds = got.expert_starts, got.expert_ends
    return received, Dispatched(None, *bounds, got.routes, None, got.tags, got.tokens)


class NormalMode:
    def __init__(self, join: Join, ranks: int, device: Any) -> None:
        self.census = Census(join, ranks, device)
        self.roads: dict[Form, Road] = {}
        self._join = join
        self._device = device
        # Outgrown, but a graph may still use them.
        self._replayed: list[Road] = []

    def dispatch(self, batch: Batch, sms: int) -> tuple[Any, Handle, list[int]]:
        if is_capturing(self._device):
            road, rows, by_expert = self._known_road(batch), batch.worst_rows, []
        else:
            counts = self.census.take(batch)
            road = self._road_for(batch.form, counts, sms)
            rows = batch.worst_rows or counts.rows
            by_expert = [] if batch.worst_rows else counts.by_expert
        targets, tags = road.address(batch)
        received, got = send(road, batch.x, targets, tags, rows)
        return received, Handle(road, batch.form, targets, tags, got, rows), by_expert

    def _known_road(self, batch: Batch) -> Road:
        road = self.roads.get(batch.form)
        if not batch.worst_rows or road is None or road.rank.capacity < batch.worst_rows:
            raise Unsupported(
                "dispatch: the stream is capturing, expected num_worst_tokens, and a call of these "
                "sizes before the capture"
            )
        road.is_captured = True
        return road

    def _road_for(self, form: Form, counts: Counts, sms: int) -> Road:
        old = self.roads.get(form)
        tokens, rows = (old.max_tokens, old.rank.capacity) if old else (0, 0)
        if old and counts.most_tokens <= tokens and counts.most_rows <= rows:
            return old
        tokens = max(tokens, _FEWEST_TOKENS, _power_of_two(counts.most_tokens))
        # Room for twice the present need, unless no routing could fill it.
        ranks = self.census.rank.ranks
        ample = min(_power_of_two(2 * max(counts.most_rows, tokens)), ranks * tokens)
        rows = max(rows, ample, counts.most_rows)
        if old and old.is_captured:
            self._replayed.append(old)
        road = self.roads[form] = Road(self._join, form, ranks, tokens, rows, self._device, sms)
        return road
