"""Times a PyTorch call as `sparsetile bench` times ours."""

import statistics
from collections.abc import Callable

import torch

REPLAYS = 25
FLUSHED_BYTES = 256 << 20

Call = Callable[[], object]
# Makes its inputs on the default device, with lengths and batches divided by its argument.
# Raises ImportError if its library is not installed.
Peer = Callable[[int], Call]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def shuffled_table(batch: int, pages: int) -> torch.Tensor:
    return torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)


def median_microseconds(call: Call) -> float:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call()
        stream.synchronize()
        # torch.cuda.graph would also collect garbage, which takes longer than most timings.
        graph.capture_begin()
        call()
        graph.capture_end()
    flushed = torch.empty(FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(REPLAYS):
        flushed.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)
