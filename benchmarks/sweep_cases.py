"""The families of `sweep.py`. A function's defaults are a listed case, or close to one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gpu_peers.timing import Call, normal, shuffled_table

import sparsetile as st

MLA_DIM, MLA_FLOPS, PAGE = 576, 2176, 64
BFLOAT16, FLOAT16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


@dataclass(frozen=True)
class Work:
    """A call, its useful flops (an e4m3 one counts half), and the bytes that it must read."""

    call: Call
    flops: float = 0
    bytes: float = 0


def lengths_of(batch: int, tokens: int, spread: str) -> torch.Tensor:
    """Of about `batch * tokens` in all."""
    shares = {
        "even": torch.ones(batch),
        "random": 2 * torch.rand(batch),
        "one long": torch.where(torch.arange(batch) == 0, batch / 2, 0.5),
    }[spread]
    return (shares * tokens).clamp(min=1).int()


def table_for(lengths: torch.Tensor, page: int) -> tuple[torch.Tensor, int]:
    """A shuffled block table, and the number of pages."""
    counts = (lengths + page - 1) // page
    used = torch.arange(int(counts.max())) < counts[:, None]
    pages = int(counts.sum())
    return torch.where(used, 0, -1).int().masked_scatter(used, shuffled_table(1, pages)), pages


def fp8_pages(format: str, pages: int, page: int, columns: int) -> st.Pages:
    """Repeats 64 random pages."""
    first = torch.empty(64, st.Pages.page_bytes(format, page), dtype=torch.uint8)
    st.Pages(first, format, page).write(torch.arange(64 * page), normal(64 * page, columns))
    return st.Pages(first.repeat(-(-pages // 64), 1), format, page)


def mla_prefill(
    heads: int = 16,
    queries: int = 2048,
    keys: int = 32768,
    picks: int = 2048,
    dtype: torch.dtype = BFLOAT16,
) -> Work:
    stride = keys // picks  # One pick from each run of keys, so that none repeats.
    indices = torch.randint(stride, (queries, picks)) + stride * torch.randperm(picks)
    q, kv = normal(queries, heads, MLA_DIM).to(dtype), normal(keys, MLA_DIM).to(dtype)
    call = partial(st.sparse_mla, q, kv, indices.int())
    return Work(call, queries * picks * heads * MLA_FLOPS, q.nbytes + kv.nbytes)


def mla_decode(
    batch: int = 32,
    heads: int = 128,
    picks: int = 2048,
    spread: str = "even",
    dtype: torch.dtype = BFLOAT16,
    format: str = "fp8_v32",
) -> Work:
    """Each sequence has 8,192 tokens. `spread` applies to the lists' lengths, up to `picks`."""
    pages = batch * 8192 // PAGE
    if format == "plain":
        cache = st.Pages(normal(pages, PAGE, MLA_DIM).to(dtype))
    else:
        cache = fp8_pages(format, pages, PAGE, MLA_DIM)
    slots = torch.randperm(pages * PAGE)[: batch * picks].int().view(batch, 1, picks)
    lengths = lengths_of(batch, picks, spread).clamp(max=picks)[:, None]
    q = normal(batch, 1, heads, MLA_DIM).to(dtype)
    pairs = int(lengths.sum())
    call = partial(st.sparse_mla, q, cache, slots, lengths=None if spread == "even" else lengths)
    return Work(call, pairs * heads * MLA_FLOPS, pairs * cache.data[0].nbytes / PAGE)


def mla_decode_h16(batch: int = 32, picks: int = 2048, format: str = "fp8_v32") -> Work:
    return mla_decode(batch, 16, picks, format=format)


def dense_mla(
    batch: int = 64,
    steps: int = 1,
    heads: int = 128,
    tokens: int = 4096,
    page: int = PAGE,
    spread: str = "even",
    dtype: torch.dtype = BFLOAT16,
) -> Work:
    lengths = lengths_of(batch, tokens, spread)
    table, pages = table_for(lengths, page)
    q, kv = normal(batch, steps, heads, MLA_DIM).to(dtype), normal(pages, page, MLA_DIM).to(dtype)
    call = partial(st.dense_mla, q, st.Pages(kv), table, lengths)
    return Work(call, int(lengths.sum()) * steps * heads * MLA_FLOPS, kv.nbytes)


def select_prefill(
    queries: int = 2048,
    keys: int = 32768,
    heads: int = 64,
    picks: int = 2048,
    dtype: torch.dtype = E4M3,
) -> Work:
    q, k = normal(queries, heads, 128).to(dtype), normal(keys, 128).to(dtype)
    ends = torch.arange(keys - queries, keys) + 1
    call = partial(st.select_tokens, q, k, torch.randn(queries, heads), picks, ends=ends)
    return Work(call, int(ends.sum()) * heads * 128 * dtype.itemsize, q.nbytes + k.nbytes)


def select_decode(
    batch: int = 64,
    steps: int = 1,
    tokens: int = 32768,
    heads: int = 64,
    page: int = PAGE,
    spread: str = "even",
) -> Work:
    lengths = lengths_of(batch, tokens, spread)
    table, pages = table_for(lengths, page)
    q, k = normal(batch, steps, heads, 128).to(E4M3), fp8_pages("fp8_index", pages, page, 128)
    weights, ends = torch.randn(batch, steps, heads), lengths[:, None].repeat(1, steps)
    call = partial(st.select_tokens, q, k, weights, 2048, ends=ends, block_table=table)
    return Work(call, int(ends.sum()) * heads * 128, int(lengths.sum()) * 132)


def attention(
    batch: int = 2,
    tokens: int = 4096,
    heads: tuple[int, int] = (32, 8),
    dim: int = 128,
    window: int | None = None,
    dtype: torch.dtype = BFLOAT16,
) -> Work:
    q, k, v = (normal(batch, tokens, count, dim).to(dtype) for count in (*heads, heads[1]))
    pairs = batch * int(torch.arange(1, tokens + 1).clamp(max=window or tokens).sum())
    call = partial(st.attention, q, k, v, causal=True, window=window)
    return Work(call, pairs * heads[0] * 4 * dim, 2 * (q.nbytes + k.nbytes))


def paged_attention(
    batch: int = 64,
    steps: int = 1,
    tokens: int = 4096,
    heads: tuple[int, int] = (32, 8),
    dim: int = 128,
    page: int = 16,
    spread: str = "even",
    dtype: torch.dtype = BFLOAT16,
) -> Work:
    lengths = lengths_of(batch, tokens, spread)
    table, pages = table_for(lengths, page)
    q = normal(batch, steps, heads[0], dim).to(BFLOAT16 if dtype == E4M3 else dtype)
    k, v = (normal(pages, page, heads[1], dim).to(dtype) for _ in range(2))
    call = partial(st.attention, q, k, v, causal=True, block_table=table, kv_lengths=lengths)
    pairs = steps * (int(lengths.sum()) - batch * (steps - 1) / 2)
    return Work(call, pairs * heads[0] * 4 * dim, 2 * k.nbytes)


def reduce_rows(
    tokens: int = 4096, hidden: int = 7168, sources: int = 8, dtype: torch.dtype = BFLOAT16
) -> Work:
    rows = normal(tokens * sources, hidden).to(dtype)
    call = partial(st.moe.reduce_rows, rows, shuffled_table(tokens, sources))
    return Work(call, bytes=rows.nbytes * (1 + 1 / sources))


SPREADS = ["random", "one long"]
GROUPINGS = [(32, 32), (28, 4), (40, 8), (64, 4), (12, 1)]

# The values that each argument takes in turn. Lists of queries span a factor of ten or more.
AXES: dict[Callable[..., Work], dict[str, list[Any]]] = {
    mla_prefill: {
        "heads": [8, 20, 32, 33, 48, 64, 65, 80, 96, 128],
        "queries": [64, 133, 300, 1000, 20480],
        "keys": [4099, 100003],
        "picks": [100, 512, 1000, 2049, 8192],
        "dtype": [FLOAT16],
    },
    mla_decode: {
        "batch": [1, 2, 3, 4, 8, 16, 33, 34, 48, 66, 67, 100, 133, 320],
        "heads": [24, 32, 40, 64, 96],
        "picks": [128, 512, 1000, 4096],
        "spread": SPREADS,
        "dtype": [FLOAT16],
        "format": ["plain"],
    },
    mla_decode_h16: {
        "batch": [1, 4, 8, 16, 66, 67, 100, 132, 133, 200, 320],
        "picks": [128, 512, 1000],
        "format": ["plain"],
    },
    dense_mla: {
        "batch": [1, 7, 33, 67, 100, 640],
        "steps": [2, 3],
        "heads": [8, 16, 32, 40, 64, 96],
        "tokens": [100, 1000, 4097],
        "page": [1, 16, 24, 256],
        "spread": SPREADS,
        "dtype": [FLOAT16],
    },
    select_prefill: {
        "queries": [16, 133, 500, 1000, 20480],
        "keys": [2048, 4099, 10007, 100003],
        "heads": [16, 32, 48],
        "picks": [100, 512, 4096],
        "dtype": [BFLOAT16],
    },
    select_decode: {
        "batch": [1, 4, 16, 67, 133, 640],
        "steps": [2, 3, 4],
        "tokens": [2048, 4099, 100003],
        "heads": [32],
        "page": [1, 16, 256],
        "spread": SPREADS,
    },
    attention: {
        "batch": [1, 20],
        "tokens": [128, 500, 1025, 4097, 10007],
        "heads": GROUPINGS,
        "dim": [64, 80, 96, 192, 256],
        "window": [128, 1000],
        "dtype": [FLOAT16],
    },
    paged_attention: {
        "batch": [1, 4, 17, 33, 100, 640],
        "steps": [2, 5, 17, 33, 100],
        "tokens": [100, 1000, 4097],
        "heads": GROUPINGS,
        "dim": [64, 256],
        "page": [1, 24, 256],
        "spread": SPREADS,
        "dtype": [FLOAT16, E4M3],
    },
    reduce_rows: {
        "tokens": [16, 128, 1000, 40960],
        "hidden": [1000, 2048, 2880, 7169],
        "sources": [1, 2, 4, 10],
        "dtype": [FLOAT16],
    },
}
