"""DeepEP's low-latency mode: fixed room for each expert, and weights that come at the combine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._operation import Array
from sparsetile._scalars import integer
from sparsetile.compat._ep_checks import INDEX_TYPES, ROW_TYPES, experts_per_rank, require_tensor
from sparsetile.compat._ep_events import is_capturing
from sparsetile.compat._ep_normal import Join
from sparsetile.moe import Dispatched, Rank

_DISPATCH, _COMBINE = "low_latency_dispatch", "low_latency_combine"
_UE8M0_COLUMNS = 512


@dataclass(eq=False)
class LowLatencyHandle:
    rank: Rank
    got: Dispatched
    shape: tuple[int, int, int]
    dtype: Any
    combine_buffer: Array | None = None


def require_handle(operation: str, handle: Any) -> LowLatencyHandle:
    if not isinstance(handle, LowLatencyHandle):
        raise wrong_type(operation, "handle", handle, f"what {_DISPATCH} returned")
    return handle


def _packed_exponents(scales: Array) -> Array:
    """Column-major power-of-two scales as ue8m0, four to an int32, and still column-major."""
    exponents = (scales.mT.view(torch.int32) >> 23).to(torch.uint8)
    return exponents.unflatten(1, (-1, 4)).mT.contiguous().view(torch.int32).squeeze(-1).mT


class LowLatencyMode:
    def __init__(self, join: Join, ranks: int, device: Any) -> None:
        self.groups: dict[tuple[Any, ...], tuple[Rank, Array]] = {}
        self._join = join
        self._ranks = ranks
        self._device = device
        # The group in which the others most likely wait when this rank has bad arguments.
        self._last: Rank | None = None

    def dispatch(
        self,
        x: Array,
        topk_idx: Array,
        max_tokens: int,
        experts: int,
        stats: Array | None,
        use_fp8: bool,
        use_ue8m0: bool,
    ) -> tuple[Any, Array, LowLatencyHandle]:
        device = self._device
        try:
            _, hidden = require_tensor(_DISPATCH, "x", x, (None, None), ROW_TYPES, device)
            tokens, top_k = require_tensor(
                _DISPATCH, "topk_idx", topk_idx, (None, None), INDEX_TYPES, device
            )
            local = experts_per_rank(_DISPATCH, experts, self._ranks)
            max_tokens = integer(_DISPATCH, "num_max_dispatch_tokens_per_rank", max_tokens)
            if stats is not None:
                name = "cumulative_local_expert_recv_stats"
                require_tensor(_DISPATCH, name, stats, (local,), INDEX_TYPES, device)
            if use_fp8 and use_ue8m0 and hidden % _UE8M0_COLUMNS:
                raise InvalidArgument(
                    f"{_DISPATCH}: hidden is {hidden}, expected a multiple of {_UE8M0_COLUMNS} "
                    "with use_ue8m0"
                )
        except InvalidArgument:
            if self._last is not None:
                self._last.refuse("dispatch")
            raise
        rank, zero = self._group(x, hidden, top_k, local, max_tokens, use_fp8)
        got = rank.dispatch(x, topk_idx, zero.expand(tokens, top_k), fp8=use_fp8)
        shape = (local, self._ranks * max_tokens, hidden)
        counts = got.expert_ends - got.expert_starts
        if stats is not None:
            stats += counts
        received = got.rows.view(shape)
        if use_fp8:
            received = received, _packed_exponents(got.scales) if use_ue8m0 else got.scales
        # `route` makes all that a combine needs, so the handle keeps no tensor alive.
        bare = Dispatched(None, None, None, None, None, None, got.tokens)
        return received, counts, LowLatencyHandle(rank, bare, shape, x.dtype)

    def combine(
        self,
        x: Array,
        topk_idx: Array,
        topk_weights: Array,
        handle: Any,
        zero_copy: bool,
        out: Array | None,
    ) -> Array:
        try:
            own = require_handle(_COMBINE, handle)
            if zero_copy and own.combine_buffer is None:
                raise InvalidArgument(
                    f"{_COMBINE}: zero_copy is set, expected get_next_low_latency_combine_buffer "
                    "first"
                )
            rows: Array = own.combine_buffer if zero_copy else x
            require_tensor(_COMBINE, "x", rows, own.shape, (own.dtype,), self._device)
        except InvalidArgument:
            if (rank := getattr(handle, "rank", self._last)) is not None:
                rank.refuse("route")
            raise
        got = own.rank.route(topk_idx, topk_weights, own.got)
        return own.rank.combine(rows.flatten(0, 1), got, out=out)

    def _group(
        self, x: Array, hidden: int, top_k: int, local: int, max_tokens: int, fp8: bool
    ) -> tuple[Rank, Array]:
        """With a zero, to stand for the weights."""
        key = (hidden, top_k, local, max_tokens, fp8, x.dtype)
        if key not in self.groups:
            if is_capturing(self._device):
                raise Unsupported(
                    f"{_DISPATCH}: the stream is capturing, expected a call of these sizes first"
                )
            rank = self._join(
                experts=local * self._ranks,
                hidden=hidden,
                top_k=top_k,
                max_tokens=max_tokens,
                like=x,
                rows_per_expert=self._ranks * max_tokens,
                fp8_only=fp8,
            )
            self.groups[key] = rank, torch.zeros(1, 1, dtype=torch.float32, device=self._device)
        self._last = self.groups[key][0]
        return self.groups[key]
