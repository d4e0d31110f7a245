"""A call of ours against several ways to write it in PyTorch."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

RUNS = 3
LEAST_SECONDS = 0.3

# Yields its result a run of queries at a time, each with at least the share of the work now done.
Parts = Iterator[tuple[float, Tensor]]
Form = Callable[[], Parts]


def check_close(ours: Tensor, theirs: Tensor) -> None:
    bound = 1e-4 if ours.dtype == torch.float32 else 2**-7 * float(theirs.abs().max())
    torch.testing.assert_close(ours.float(), theirs, atol=bound, rtol=0)


@dataclass(frozen=True)
class Contest:
    flops: int
    ours: dict[str, Callable[[], Tensor]]  # by the type of the inputs
    forms: dict[str, Form]  # The likely winner goes first, so that the others end early.
    check: Callable[[Tensor, Tensor], None] = check_close


def chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def runs() -> Iterator[int]:
    """Short calls get more of them."""
    start, count = time.perf_counter(), 0
    while count < RUNS or time.perf_counter() - start < LEAST_SECONDS:
        yield count
        count += 1


def time_ours(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    best = math.inf
    for _ in runs():
        start = time.perf_counter()
        result = call()
        best = min(best, time.perf_counter() - start)
    return best, result


def time_form(form: Form, limit: float) -> tuple[float, list[Tensor]]:
    """The seconds of one run, or infinity once it is on course to take longer than `limit`."""
    parts = []
    start = time.perf_counter()
    for done, part in form():
        parts.append(part)
        # The tenth allows for a slow start.
        if time.perf_counter() - start > limit * (done + 0.1):
            return math.inf, []
    return time.perf_counter() - start, parts


def best_of_torch(forms: dict[str, Form]) -> tuple[float, str, Tensor]:
    best, winner, result = math.inf, "", []
    for _ in runs():
        contenders = {}
        for name, form in forms.items():
            seconds, parts = time_form(form, limit=1.3 * best)
            if seconds < math.inf or name == winner:
                contenders[name] = form
            if seconds < best:
                best, winner, result = seconds, name, parts
        forms = contenders
    return best, winner, torch.cat(result)
