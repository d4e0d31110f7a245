"""`select_tokens`. PyTorch gets each sequence's keys in one piece, and may leave picks unsorted."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import sparsetile as st

from .contest import Contest, Form, Parts, chunks

HEADS, HEAD_DIM, PICKS, PAGE_SIZE = 64, 128, 2048, 64
PAIR_FLOPS = 2 * HEADS * HEAD_DIM
E4M3 = torch.float8_e4m3fn


def score_then_pick(q: Tensor, k: Tensor, weights: Tensor, rows: int, columns: int) -> Parts:
    """`q [B, S, H, D]` are the last of causal sequences `k [B, N, D]`."""
    batch, queries = q.shape[:2]
    keys = k.shape[1]
    for b in range(batch):
        for part in chunks(queries, rows):
            count, visible = part.stop - part.start, keys - queries + part.stop
            scores = torch.empty(count, visible)
            for run in chunks(visible, columns):
                products = (q[b, part] @ k[b, run].T).relu_()
                scores[:, run] = torch.bmm(weights[b, part, None], products)[:, 0]
            scores[:, -count:] += torch.full((count, count), -math.inf).triu(1)
            yield (b + part.stop / queries) / batch, scores.topk(PICKS, sorted=False).indices


def forms(q: Tensor, k: Tensor, weights: Tensor) -> dict[str, Form]:
    return {
        f"matmul, {rows} queries by {columns} keys": partial(
            score_then_pick, q, k, weights, rows, columns
        )
        for rows in (8, 2, 32, 1)
        for columns in (2048, 512, 8192, 32768)
        if rows <= q.shape[1]
    }


def check_picks(ours: Tensor, theirs: Tensor) -> None:
    """Rounding may swap a pick for the next best."""
    for mine, other in zip(ours.view(-1, PICKS), theirs, strict=True):
        if int(torch.isin(mine, other).sum()) < PICKS - 2:
            raise AssertionError("PyTorch picks other tokens")


def make_queries(batch: int, queries: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    return torch.randn(batch, queries, HEADS, HEAD_DIM).to(E4M3), torch.randn(batch, queries, HEADS)


def prefill(queries: int, keys: int) -> Contest:
    q, weights = make_queries(1, queries)
    k, scales = torch.randn(keys, HEAD_DIM).to(E4M3), torch.rand(keys) + 0.5
    ends = torch.arange(keys - queries, keys) + 1
    ours = partial(st.select_tokens, q[0], k, weights[0], PICKS, k_scale=scales, ends=ends)
    return Contest(
        flops=int(ends.sum()) * PAIR_FLOPS,
        ours={"e4m3": ours},
        forms=forms(q.float(), (k.float() * scales[:, None])[None], weights),
        check=check_picks,
    )


def decode(batch: int, keys: int) -> Contest:
    q, weights = make_queries(batch, 1)
    table = torch.randperm(batch * keys // PAGE_SIZE).view(batch, -1)
    shape = (table.numel(), st.Pages.page_bytes("fp8_index", PAGE_SIZE))
    pages = st.Pages(torch.zeros(shape, dtype=torch.uint8), "fp8_index", PAGE_SIZE)
    k = torch.empty(batch, keys, HEAD_DIM)
    for b in range(batch):
        slots = (table[b, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
        pages.write(slots, torch.randn(keys, HEAD_DIM).bfloat16())
        k[b] = pages.read(slots)
    return Contest(
        flops=batch * keys * PAIR_FLOPS,
        ours={"fp8_index": partial(st.select_tokens, q, pages, weights, PICKS, block_table=table)},
        forms=forms(q.float(), k, weights),
        check=check_picks,
    )


CASES: dict[str, Callable[[], Contest]] = {
    "select-prefill": partial(prefill, 256, 32768),
    "select-prefill-long": partial(prefill, 64, 131072),
    "select-decode-b1": partial(decode, 1, 131072),
    "select-decode-b64": partial(decode, 64, 32768),
}
