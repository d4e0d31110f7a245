"""Making groups, of threads or of processes."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from sparsetile._arrays import first_kind
from sparsetile._errors import Error, InvalidArgument
from sparsetile._objects import native, sample_of
from sparsetile._operation import Array, Operation
from sparsetile._scalars import integer
from sparsetile.moe._launchers import launcher_of
from sparsetile.moe._options import DEFAULT_TIMEOUT, Options
from sparsetile.moe._rank import Rank

_LOCAL_GROUP = Operation("local_group", lambda index: "like", ())
_JOIN = Operation("join", lambda index: "like", ())
_GROUP_BYTES = Operation("group_bytes", lambda index: "like", ())
# More than the library allows.
_RANK_LIMIT = 1 << 16


@cache
def _release_the_gil() -> None:
    """Ranks wait for each other, so this must hold whatever tvm_ffi's default has been set to."""
    calls = ("dispatch", "route", "combine", "refuse", "check", "traffic")
    for name in ("join", "refuse_to_join", "release_rank", *calls):
        native(name).release_gil = True


def _cards(samples: list[Array], n: int) -> list[int]:
    if len(samples) != n or not samples:
        raise InvalidArgument(f"local_group: like has {len(samples)} arrays, expected n, {n}")
    cards = [first_kind(_LOCAL_GROUP, sample).card(sample) for sample in samples]
    sorts = {
        (type(sample), getattr(sample, "dtype", None), card is None)
        for sample, card in zip(samples, cards, strict=True)
    }
    if len(sorts) > 1:
        raise InvalidArgument(
            "local_group: like's arrays differ in kind, type or back end, expected only in card"
        )
    return [card for card in cards if card is not None]


def local_group(
    n: int,
    *,
    experts: int,
    hidden: int,
    top_k: int,
    max_tokens: int,
    like: Array | Sequence[Array],
    nodes: Sequence[int] | None = None,
    placement: Sequence[int] | None = None,
    align: int = 1,
    capacity: int | None = None,
    max_sms: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **options: Any,
) -> list[Rank]:
    """Makes `n` ranks in this process, each to be called from its own thread.

    Args:
        max_tokens: The most tokens that one rank gives to one dispatch.
        like: An array of the kind, type and device that tokens will have, or a list with one for
            each rank, to put the ranks on several cards.
        nodes: Each rank's node. The default is one node.
        placement: Each expert's rank. The default is consecutive runs, the first `experts % n`
            ranks holding one more.
        align: Each local expert's rows start at a multiple of it.
        capacity: The rows that a rank can receive, padding included. The default is the worst case.
        max_sms: The most multiprocessors that a rank takes. The default is its share of the card.
        timeout: Seconds that a rank waits for another.

    Further options:
        rows_per_expert: Local expert `e` starts at row `e * rows_per_expert` whatever the counts,
            as a masked grouped GEMM wants. It takes the place of `align` and `capacity`.
        exact: For prefill over NCCL. Calls read the counts back and send only the rows in use, so
            they synchronise and cannot be captured.
        fp8_only: Every dispatch is FP8, which halves its buffers.
        ring_tokens: The tokens of one rank that can be on their way at once.
        tag_words: The width of `dispatch`'s `tags`.
    """
    sizes = {"experts": experts, "hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
    options |= {"nodes": nodes, "placement": placement, "align": align, "capacity": capacity}
    options |= {"max_sms": max_sms, "timeout": timeout}
    checked = Options("local_group", sizes | options)
    n = integer("local_group", "n", n)
    listed = isinstance(like, list | tuple)
    samples = [sample_of(_LOCAL_GROUP, one) for one in (like if listed else [like])]
    cards = array("q", _cards(samples, n) if listed else [])
    kind = first_kind(_LOCAL_GROUP, samples[0])
    _release_the_gil()
    numbers = array("q", [0]) * min(n, _RANK_LIMIT)
    lists = (*cards.buffer_info(), *numbers.buffer_info())
    kind.run(_LOCAL_GROUP, (samples[0],), (), (*checked.scalars, n, *lists))
    if not listed:
        samples = [sample_of(_LOCAL_GROUP, like) for _ in range(n)]
    return [Rank(number, own, checked) for number, own in zip(numbers, samples, strict=True)]


def join(
    group: Any,
    *,
    experts: int,
    hidden: int,
    top_k: int,
    max_tokens: int,
    like: Array,
    **options: Any,
) -> Rank:
    """Makes this process's rank of a group. Every process of `group` calls it.

    Args:
        group: A torch.distributed group of any back end (None is the default group), or an mpi4py
            communicator. The new group carries its rows on connections of its own.
        options: `local_group`'s. By default the ranks of one host are a node. Options that are
            wrong on any rank, or differ in more than `max_sms` and `timeout`, are an error on all.
    """
    launcher = launcher_of(group, options.get("timeout", DEFAULT_TIMEOUT))
    _release_the_gil()
    sizes = {"experts": experts, "hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
    number = array("q", [0, 0])  # The rank's, and whether the library was reached.
    try:
        checked = Options("join", sizes | options)
        sample = sample_of(_JOIN, like)
        kind = first_kind(_JOIN, sample)
        kind.run(_JOIN, (sample,), (), (*checked.scalars, *number.buffer_info(), *launcher.scalars))
    except Exception:
        if not number[1]:
            with suppress(Error):
                native("refuse_to_join")(*launcher.scalars)
        raise
    rank = Rank(number[0], sample, checked, launcher)
    if kind.card(sample) is None:
        launcher.connect()
    return rank


class GroupBytes(int):
    """The memory of the rank that needs most: the sum of `buffers` and `results`."""

    buffers: int
    """What the group allocates when it is made, outside the framework's allocator."""
    results: int
    """One `Dispatched`."""


def group_bytes(
    n: int,
    *,
    experts: int,
    hidden: int,
    top_k: int,
    max_tokens: int,
    like: Array | None = None,
    **options: Any,
) -> GroupBytes:
    """The memory that a rank of such a group will need. The arguments are `local_group`'s.

    Without `like` the answer is for the GPU, and needs none.
    """
    sizes = {"experts": experts, "hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
    checked = Options("group_bytes", sizes | options)
    parts = array("q", [0, 0])
    scalars = (*checked.scalars, integer("group_bytes", "n", n), *parts.buffer_info())
    if like is None:
        native("group_bytes")(0, None, None, *scalars)
    else:
        sample = sample_of(_GROUP_BYTES, like)
        first_kind(_GROUP_BYTES, sample).run(_GROUP_BYTES, (sample,), (), scalars)
    total = GroupBytes(sum(parts))
    total.buffers, total.results = parts
    return total
