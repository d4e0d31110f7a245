"""DeepEP's events, and the stream on which its asynchronous calls run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from sparsetile._operation import Array


class EventHandle:
    """The present place in the current stream. Before CUDA is in use there is none."""

    def __init__(self) -> None:
        in_use = torch.cuda.is_initialized()
        self._event = torch.cuda.current_stream().record_event() if in_use else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of a call. Leaving a `with` block makes the current stream wait for it."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], None] | None = None
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], None]) -> None:
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._releases = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *error: object) -> None:
        releases, self._releases = self._releases, False
        self.current_stream_wait(releases)


def is_capturing(device: Any) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def _tensors_in(value: Any) -> Iterator[Array]:
    if isinstance(value, tuple):
        for part in value:
            yield from _tensors_in(part)
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        yield value


def run_after(
    previous: EventOverlap | None,
    async_finish: bool,
    side: Any,
    inputs: tuple[Any, ...],
    call: Callable[[], tuple[Any, ...]],
) -> tuple[Any, ...]:
    """`call`'s results and then its event. If asynchronous and not captured, it runs on `side`."""
    event = getattr(previous, "event", None)
    if not async_finish or side is None or is_capturing(side.device):
        if event is not None:
            event.current_stream_wait()
        return *call(), EventOverlap(EventHandle() if async_finish else None)
    current = torch.cuda.current_stream(side.device)
    if event is None:
        side.wait_stream(current)
    # The allocator must not reuse for one stream what the other still reads.
    for tensor in _tensors_in(inputs):
        tensor.record_stream(side)
    with torch.cuda.stream(side):
        if event is not None:
            event.current_stream_wait()
        results = call()
        end = EventHandle()
    for tensor in _tensors_in(results):
        tensor.record_stream(current)
    return *results, EventOverlap(end)
