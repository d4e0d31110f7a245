"""Measures the host time of KVCache's calls: `python benchmarks/kv_cache.py [cpu|cuda]`.

Each figure is the median of 200 calls from Python, on 256 sequences in pages of 16. The card is
idle before each call.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import sparsetile as st

ROUNDS = 200
SEQS = list(range(256))
ONE_EACH = [1] * len(SEQS)
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}


def microseconds(call: Callable[[int], object], device: str) -> float:
    times = []
    for number in range(ROUNDS):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def filled(
    like: torch.Tensor, length: int, window: int | None = None, rope: st.Rope | None = None
) -> st.KVCache:
    """`begin` touches no keys, so the pages have one small head, and nothing is stored in them."""
    pages = len(SEQS) * (length + 4 * ROUNDS + 32) // 16
    cache = st.KVCache(1, 1, 128, num_pages=pages, like=like, rope=rope)
    for seq in SEQS:
        cache.add(seq, window=window, sinks=4 if window else 0)
        cache.begin([seq], [length + seq % 16])
    return cache


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    x = torch.zeros(len(SEQS), 1, 128, dtype=torch.bfloat16, device=device)

    def report(name: str, call: Callable[[int], object]) -> None:
        print(f"{name:52}{microseconds(call, device):6.1f} us", flush=True)

    def decode(name: str, cache: st.KVCache, orders: list[list[int]]) -> None:
        report(f"begin, {name}", lambda n: cache.begin(orders[n % len(orders)], ONE_EACH))

    decode("4,096 tokens", filled(x, 4096), [SEQS])
    decode("32,768 tokens", filled(x, 32768), [SEQS])
    decode("4,096 tokens, every sequence in another row", filled(x, 4096), [SEQS, SEQS[::-1]])
    decode("windows of 4,096 with sinks", filled(x, 4096, window=4096), [SEQS])
    rope = st.Rope(128, DYNAMIC, max_position_embeddings=2048)
    decode("4,096 tokens, dynamic RoPE", filled(x, 4096, rope=rope), [SEQS])
    if device == "cuda":
        step = filled(x, 16, rope=rope).begin(SEQS, ONE_EACH)
        report("attend", lambda _: step.attend(0, x, x, x))


if __name__ == "__main__":
    main()
