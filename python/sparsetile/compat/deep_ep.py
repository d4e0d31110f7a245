"""DeepEP's V1 `Buffer`, as of its commit dd758ca, on PyTorch tensors.

The work is `sparsetile.moe`'s, whose errors use its own names for the arguments. A Buffer makes a
group at the first call of each shape, so that call is slow and cannot be captured.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sparsetile import moe
from sparsetile._errors import Error, InvalidArgument, Unsupported, wrong_type
from sparsetile._operation import Array
from sparsetile._scalars import integer
from sparsetile.compat._ep_checks import (
    INDEX_TYPES,
    experts_per_rank,
    require_tensor,
    require_unset,
)
from sparsetile.compat._ep_events import EventHandle, EventOverlap, is_capturing, run_after
from sparsetile.compat._ep_low_latency import LowLatencyMode, require_handle
from sparsetile.compat._ep_normal import Handle, NormalMode, check_batch, send

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64

# Groups size their own buffers, but engines expect a hint above 0.
_SIZE_HINT = 128


@dataclass
class Config:
    """Only `num_sms` counts, and only in the dispatch that makes a group."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _SIZE_HINT

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _SIZE_HINT


def _nothing_to_receive() -> None:
    """The hook of a low-latency call, whose receiving is queued already."""


def _require_normal_handle(operation: str, handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise wrong_type(operation, "handle", handle, "what dispatch returned")
    return handle


class Buffer:
    """Every process of `group`, or of the mpi4py communicator `comm`, makes one.

    The sizes and the settings of NVSHMEM and NVLink have no effect. Beyond DeepEP's arguments:

    Args:
        device: Where the tensors will be. The default is the current card, or without one the CPU.
        nodes, timeout: As for `sparsetile.moe.join`.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: Any = None,
        nodes: Sequence[int] | None = None,
        timeout: float = 100,
    ) -> None:
        require_unset("Buffer", enable_shrink=enable_shrink)
        self.group = comm if group is None else group
        if not hasattr(self.group, "Get_size" if group is None else "get_group_store"):
            raise wrong_type("Buffer", "group", self.group, "a torch.distributed group, or comm")
        self.group_size: int = comm.Get_size() if group is None else group.size()
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = False
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.empty(0, device=device).device
        self._stream = torch.cuda.Stream(self.device, -1) if self.device.type == "cuda" else None
        join = partial(moe.join, self.group, nodes=nodes, timeout=timeout)
        normal = NormalMode(join, self.group_size, self.device)
        self.rank: int = normal.census.rank.index
        self._nodes = torch.tensor(normal.census.rank.nodes, device=self.device)
        self._node_count = max(normal.census.rank.nodes) + 1
        self._modes: tuple[NormalMode, LowLatencyMode] | None
        self._modes = normal, LowLatencyMode(join, self.group_size, self.device)

    def destroy(self) -> None:
        """Lets the groups go. One that a handle refers to lasts as long as that."""
        self._modes = None

    def check(self) -> None:
        """Not DeepEP's: waits for the calls so far, and raises what went wrong on the GPU."""
        normal, low_latency = self._live("check")
        for road in normal.roads.values():
            road.rank.check()
        for rank, _ in low_latency.groups.values():
            rank.check()

    def _live(self, operation: str) -> tuple[NormalMode, LowLatencyMode]:
        if self._modes is None:
            raise InvalidArgument(f"{operation}: the Buffer has been destroyed")
        return self._modes

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Engines ask this to learn whether FP8 and the low-latency calls are there."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """The multiprocessors of the normal mode's groups that are made from now on."""
        if integer("set_num_sms", "new_num_sms", new_num_sms) < 1:
            raise InvalidArgument(f"set_num_sms: new_num_sms is {new_num_sms}, expected at least 1")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return _SIZE_HINT

    def get_comm_stream(self) -> Any:
        """Where the normal mode's calls run with `async_finish`. None on the CPU."""
        return self._stream

    def get_dispatch_layout(
        self,
        topk_idx: Array,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """The tokens for each rank, node (None if one) and expert, `is_token_in_rank`, an event."""
        name, ranks = "get_dispatch_layout", self.group_size
        tokens, _ = require_tensor(
            name, "topk_idx", topk_idx, (None, None), INDEX_TYPES, self.device
        )
        local = experts_per_rank(name, num_experts, ranks)

        def layout() -> tuple[Any, ...]:
            # Absent choices count for one more expert, on one more rank.
            ids = torch.where(topk_idx < 0, num_experts, topk_idx.long()).clamp_(max=num_experts)
            per_expert = ids.new_zeros(num_experts + 1, dtype=torch.int32)
            per_expert.index_add_(0, ids.flatten(), per_expert.new_ones(ids.numel()))
            in_rank = ids.new_zeros((tokens, ranks + 1), dtype=torch.bool)
            in_rank = in_rank.scatter_(1, ids // local, True)[:, :ranks].contiguous()
            per_node = None
            if self._node_count > 1:
                hits = per_expert.new_zeros(tokens, self._node_count)
                per_node = (hits.index_add_(1, self._nodes, in_rank.int()) > 0).sum(0).int()
            return in_rank.sum(0, dtype=torch.int32), per_node, per_expert[:-1], in_rank

        return run_after(previous_event, async_finish, self._stream, (topk_idx,), layout)

    def dispatch(
        self,
        x: Array | tuple[Array, Array],
        handle: Any = None,
        num_tokens_per_rank: Array | None = None,
        num_tokens_per_rdma_rank: Array | None = None,
        is_token_in_rank: Array | None = None,
        num_tokens_per_expert: Array | None = None,
        topk_idx: Array | None = None,
        topk_weights: Array | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """A row for each token that has an expert here, by source rank and token.

        Gives the rows, their local ids and weights, each local expert's aligned count, a handle
        and an event. With `handle`, the routing is that dispatch's, and only the rows come.
        """
        normal, _ = self._live("dispatch")
        run = partial(run_after, previous_event, async_finish, self._stream)
        if isinstance(handle, Handle):

            def again() -> tuple[Any, ...]:
                received, _ = send(handle.road, x, handle.targets, handle.tags, handle.rows)
                return received, None, None, None, None

            if topk_idx is not None or topk_weights is not None:
                handle.road.rank.refuse("dispatch")
                raise InvalidArgument("dispatch: handle is given, expected no topk_idx or weights")
            return run((x, handle.tensors()), again)

        inputs = (x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights)
        try:
            if handle is not None:
                _require_normal_handle("dispatch", handle)
            align = integer("dispatch", "expert_alignment", expert_alignment)
            if align < 1:
                raise InvalidArgument(f"dispatch: expert_alignment is {align}, expected at least 1")
            worst = integer("dispatch", "num_worst_tokens", num_worst_tokens)
            batch = check_batch(*inputs, worst, self.group_size, self.device)
        except Error:
            if not is_capturing(self.device):
                normal.census.rank.refuse("dispatch")
            raise

        def first() -> tuple[Any, ...]:
            received, made, counts = normal.dispatch(batch, (config or Buffer).num_sms)
            ids = weights = None
            if topk_idx is not None:
                ids, weights = made.choices()
                ids = ids.to(topk_idx.dtype)
            aligned = [count + -count % align for count in counts]
            return received, ids, weights, aligned, made, made.tensors()

        *results, _, event = run(inputs, first)
        return *results, event

    def combine(
        self,
        x: Array,
        handle: Any,
        topk_weights: Array | None = None,
        bias: Array | tuple[Array, Array] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Each token's rows summed without weights, the sum of its `topk_weights`, an event."""
        self._live("combine")
        own = _require_normal_handle("combine", handle)
        rank, dtypes = own.road.rank, (own.road.like.dtype,)
        biases = [one for one in (bias if isinstance(bias, tuple) else (bias,)) if one is not None]
        try:
            require_tensor("combine", "x", x, (own.rows, own.form.hidden), dtypes, self.device)
            for one in biases:
                shape = (own.got.tokens, own.form.hidden)
                require_tensor("combine", "bias", one, shape, dtypes, self.device)
            if topk_weights is not None:
                shape, floats = (own.rows, own.form.top_k), (torch.float32,)
                require_tensor("combine", "topk_weights", topk_weights, shape, floats, self.device)
        except InvalidArgument:
            rank.refuse("combine", own.got)
            raise

        def sums() -> tuple[Any, ...]:
            y = rank.combine(x, own.got)
            if biases:
                y = sum(biases, y.float()).to(y.dtype)
            return y, None if topk_weights is None else own.road.sum_weights(topk_weights, own)

        inputs = (x, topk_weights, bias, own.tensors())
        return run_after(previous_event, async_finish, self._stream, inputs, sums)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The modes share no memory, so there is nothing to clean."""

    def low_latency_dispatch(
        self,
        x: Array,
        topk_idx: Array,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Array | None = None,
        dispatch_wait_recv_cost_stats: Array | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **others: Any,
    ) -> tuple[Any, Array, Any, EventOverlap, Callable[[], None] | None]:
        """Gives rows `[local experts, ranks * max tokens, hidden]`, counts, handle, event, hook.

        With `use_fp8` the rows come with their scales, which are always powers of two.
        """
        name = "low_latency_dispatch"
        require_unset(name, dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **others)
        results = self._live(name)[1].dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,
            cumulative_local_expert_recv_stats, bool(use_fp8), bool(use_ue8m0),
        )  # fmt: skip
        event = EventOverlap(EventHandle() if async_finish else None)
        return *results, event, _nothing_to_receive if return_recv_hook else None

    def low_latency_combine(
        self,
        x: Array,
        topk_idx: Array,
        topk_weights: Array,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Array | None = None,
        combine_wait_recv_cost_stats: Array | None = None,
        **others: Any,
    ) -> tuple[Array, EventOverlap, Callable[[], None] | None]:
        """Each token's weighted sum, an event and a hook. `topk_idx` is the dispatch's."""
        name = "low_latency_combine"
        others |= {"combine_wait_recv_cost_stats": combine_wait_recv_cost_stats}
        require_unset(name, use_logfmt=use_logfmt, **others)
        y = self._live(name)[1].combine(x, topk_idx, topk_weights, handle, bool(zero_copy), out)
        event = EventOverlap(EventHandle() if async_finish else None)
        return y, event, _nothing_to_receive if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Array:
        """The tensor that this handle's combine reads with `zero_copy`."""
        own = require_handle("get_next_low_latency_combine_buffer", handle)
        if own.combine_buffer is None:
            own.combine_buffer = torch.empty(own.shape, dtype=own.dtype, device=self.device)
        return own.combine_buffer

    def get_local_buffer_tensor(self, *arguments: Any, **options: Any) -> None:
        raise Unsupported("get_local_buffer_tensor: a group's buffers are not exposed")

    def low_latency_update_mask_buffer(self, *arguments: Any, **options: Any) -> None:
        raise Unsupported("Buffer: ranks cannot be masked; the survivors make a new Buffer")

    low_latency_query_mask_buffer = low_latency_clean_mask_buffer = low_latency_update_mask_buffer
