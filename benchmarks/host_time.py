"""Measures the host time of warm PyTorch calls: `python benchmarks/host_time.py [cpu|cuda]`.

The figure is the median over 200 rounds of the mean of 20 calls. The card is idle at the start of
each round and its queue never fills, so the host waits for nothing. On the CPU the batch is empty,
which leaves the cost of the Python layer.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import sparsetile as st
from sparsetile.compat.flash_mla import (
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

ROUNDS = 200
CALLS = 20


def host_microseconds(call: Callable[[], object], device: str) -> float:
    call()
    means = []
    for _ in range(ROUNDS):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        means.append((time.perf_counter() - start) / CALLS)
    return 1e6 * statistics.median(means)


def inputs(queries: int, picks: int, device: str) -> tuple[torch.Tensor, ...]:
    q = torch.randn(queries, 16, 576, dtype=torch.bfloat16, device=device)
    kv = torch.randn(4096, 1, 576, dtype=torch.bfloat16, device=device)
    indices = torch.randint(4096, (queries, 1, picks), dtype=torch.int32, device=device)
    return q, kv, indices


def decode_calls(batch: int, device: str) -> dict[str, Callable[[], object]]:
    """One token a sequence, over 4,096 tokens in FP8 pages of 64."""
    zeros = partial(torch.zeros, device=device)
    latents = st.Pages(zeros(64, 64, 1, 656, dtype=torch.uint8), "fp8_v32")
    keys = st.Pages(zeros(64, 64, 1, 132, dtype=torch.uint8), "fp8_index")
    table, slots = zeros(batch, 64, dtype=torch.int32), zeros(batch, dtype=torch.int32)
    q, lengths = zeros(batch, 1, 16, 576, dtype=torch.bfloat16), slots + 4096
    scoring = zeros(batch, 1, 64, 128, dtype=torch.float8_e4m3fn), keys, zeros(batch, 1, 64)
    picks = st.select_tokens(*scoring, 2048, block_table=table)
    flash = q, latents.data, None, None, 512, *get_mla_metadata()
    return {
        "Pages.write": partial(latents.write, slots, q[:, 0, 0]),
        "select_tokens": partial(st.select_tokens, *scoring, 2048, block_table=table),
        "sparse_mla, pages": partial(st.sparse_mla, q, latents, picks, block_table=table),
        "dense_mla": partial(st.dense_mla, q, latents, table, lengths),
        "flash_mla_with_kvcache": partial(
            flash_mla_with_kvcache, *flash, is_fp8_kvcache=True, indices=picks
        ),
    }


def attention_calls(batch: int, device: str) -> dict[str, Callable[[], object]]:
    """256 tokens a sequence, in four documents."""
    q = torch.randn(batch, 256, 2, 64, dtype=torch.bfloat16, device=device)
    ready = st.masks.document(torch.arange(256, device=device) // 64)
    build = partial(st.block_mask, ready, batch, None, 256, 256, like=q)
    attend = partial(st.attention, q, q, q)
    return {
        "attention": partial(attend, causal=True),
        "attention, BlockMask": partial(attend, mask=build()),
        "attention, ready mask": partial(attend, mask=ready),
        "attention, mask function": partial(attend, mask=st.masks.Mask(ready.function)),
        "block_mask": build,
    }


def cache_calls(batch: int, device: str) -> dict[str, Callable[[], object]]:
    """One token a sequence, rotated and stored after 1,024 others."""
    q = torch.randn(batch, 32, 128, dtype=torch.bfloat16, device=device)
    kv = q[:, :8].clone()
    cache = st.KVCache(1, 8, 128, num_pages=1024, like=q, rope=st.Rope(128))
    for seq in range(batch):
        cache.add(seq)
    past = kv.repeat(1024, 1, 1)
    cache.begin(range(batch), [1024] * batch).attend(0, past, past, past)
    return {"Step.attend": partial(cache.begin(range(batch), [1] * batch).attend, 0, q, kv, kv)}


def calls(device: str) -> dict[str, Callable[[], object]]:
    small = inputs(8, 2048, device) if device == "cuda" else inputs(0, 0, device)
    state = st.sparse_mla(*small)
    named: dict[str, Callable[[], object]] = {
        "sparse_mla": partial(st.sparse_mla, *small),
        "sparse_mla, out=": partial(st.sparse_mla, *small, out=state[0]),
        "flash_mla_sparse_fwd": partial(flash_mla_sparse_fwd, *small, 0.04),
        "merge_states of 2": partial(st.merge_states, [state, state]),
        **decode_calls(len(small[0]), device),
        **attention_calls(len(small[0]), device),
        **cache_calls(len(small[0]), device),
        "torch.add, for scale": partial(torch.add, state[0], state[0]),
    }
    if device == "cuda":
        main_case = inputs(4096, 2048, device)
        named["sparse_mla, 4,096 queries"] = partial(st.sparse_mla, *main_case, causal=True)
    return named


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    for name, call in calls(device).items():
        print(f"{name:28}{host_microseconds(call, device):6.1f} us")


if __name__ == "__main__":
    main()
